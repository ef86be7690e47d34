"""A log is read as launches and processes: who said what, when, and what happened next."""

import sys
from typing import NamedTuple

import pytest

from pytest_distrepro._model.errors import InputError
from pytest_distrepro._postmortem.diagnosis import explain
from pytest_distrepro._postmortem.reading import read_runs

from .lines import (
    BANNER,
    CAUGHT,
    LAUNCHER,
    SCRIPT,
    deepspeed_fails,
    in_call,
    labelled,
    nccl_start,
    slurm_cancels,
    steps,
    timeouts,
    torchrun_fails,
    torchrun_gets,
    traceback,
)


class Reading(NamedTuple):
    kind: str
    culprits: tuple
    proven: bool
    says: str
    avoids: str = "\0"


def verdicts(*paths):
    return [explain(run) for _, run in read_runs(paths)]


def text_of(verdict):
    return " ".join(verdict.message.split())


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "job.log").write_text(text)
        return verdicts(tmp_path / "job.log")

    return read


def assert_reads(found, expected):
    (verdict,) = found
    assert (verdict.kind, verdict.culprits, verdict.proven) == expected[:3], verdict.message
    assert expected.says in text_of(verdict)
    assert expected.avoids not in text_of(verdict)


BAD_KEY = "KeyError: 'mask'"
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.00 GiB."
UPLOAD_FAILED = traceback("TimeoutError: the bucket is slow", CAUGHT)
HELPERS_END = traceback("EOFError", (("<string>", 1, "<module>", "serve()"),))
LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:9"
ABORT = "terminate called after throwing an instance of 'c10::Error'\n  what():  CUDA error: busy\n"
MIXED = (
    "Traceback (most recent call last):\nTraceback (most recent call last):\n"
    + '  File "/work/run.py", line 3, in <module>\n' * 2
    + "        load(name)load(name)\n\n"
)
NO_PORT = (
    "torch.distributed.DistNetworkError: The server socket has failed to listen on any local"
    " network address. The server socket has failed to bind to [::]:12355 (errno: 98 - Address"
    " already in use)."
)
INTERRUPTS = traceback("KeyboardInterrupt", in_call("barrier"), 0) + traceback(
    "KeyboardInterrupt", SCRIPT, 1
)

ENDINGS = {
    "a handled error, and another status": (
        UPLOAD_FAILED + steps(3) + torchrun_fails({1: 7}, 4),
        Reading("rank_crash", (1,), False, "status 7", "TimeoutError"),
    ),
    "a handled error, long before the same status": (
        f"2026-05-07 08:10:00 ERROR upload failed\n{UPLOAD_FAILED}" + torchrun_fails({1: 1}, 4),
        Reading("rank_crash", (1,), False, "status 1", "TimeoutError"),
    ),
    "a handled error, and much training": (
        UPLOAD_FAILED + steps(4000) + torchrun_fails({1: 1}, 4),
        Reading("rank_crash", (1,), False, "step 3999", "TimeoutError"),
    ),
    "a handled error, and a real one": (
        UPLOAD_FAILED + traceback(BAD_KEY) + torchrun_fails({1: 1}, 4),
        Reading("rank_error", (1,), True, BAD_KEY, "TimeoutError"),
    ),
    "a trimmed traceback, as Hydra prints": (
        traceback(BAD_KEY, SCRIPT[1:]) + torchrun_fails({1: 1}, 4),
        Reading("rank_error", (1,), True, BAD_KEY),
    ),
    "buffered progress after the fatal error": (
        traceback(BAD_KEY) + steps(100) + torchrun_fails({1: 1}, 4),
        Reading("rank_error", (1,), True, BAD_KEY),
    ),
    "an abort that its rank outlived": (
        labelled("[default1]:", ABORT + steps(3))
        + labelled("[default3]:", traceback(BAD_KEY, rank=3))
        + torchrun_fails({3: 1}, 4),
        Reading("rank_error", (3,), True, BAD_KEY, "CUDA"),
    ),
    "an abort that ended its rank": (
        labelled("[default1]:", ABORT)
        + labelled("[default0]:", steps(3))
        + torchrun_fails({1: -6}, 4),
        Reading("rank_error", (1,), True, "CUDA error: busy"),
    ),
    "the first nameless error counts": (
        traceback(BAD_KEY) + HELPERS_END + torchrun_fails({2: 1}, 4),
        Reading("rank_error", (2,), True, BAD_KEY, "EOFError"),
    ),
    "a peer's failure does not count, though it is printed first": (
        traceback(LOST_PEER, in_call("barrier")) + traceback(BAD_KEY) + torchrun_fails({2: 1}, 4),
        Reading("rank_error", (2,), True, BAD_KEY),
    ),
    "two different nameless errors leave the rank a guess": (
        traceback(BAD_KEY) + traceback("OSError: full") + torchrun_fails({2: 1}, 4),
        Reading("rank_error", (2,), False, BAD_KEY),
    ),
    "every rank raised, and the launcher saw only one": (
        traceback(BAD_KEY) * 4 + torchrun_fails({2: 1}, 4),
        Reading("rank_error", (), True, "4 times"),
    ),
    "a nameless error goes to the one silent rank": (
        nccl_start(range(4), 4) + traceback(BAD_KEY) + timeouts([0, 2, 3]),
        Reading("rank_error", (1,), False, BAD_KEY),
    ),
    "a nameless error that every rank outlived": (
        nccl_start(range(4), 4) + traceback(BAD_KEY) + timeouts(range(4)),
        Reading("transport_stall", (), False, "all 4 ranks", BAD_KEY),
    ),
    "a traceback that a hook printed first": (
        traceback(BAD_KEY) + traceback(BAD_KEY, rank=3) + torchrun_fails({3: 1}, 4),
        Reading("rank_error", (3,), True, BAD_KEY, "a process"),
    ),
    "two tracebacks mixed word by word": (
        f"{MIXED}KeyErrorKeyError: : 'mask''mask'\n\n" + torchrun_fails({1: 1, 3: 1}, 4),
        Reading("rank_error", (1, 3), True, f"{BAD_KEY} (on ranks 1, 3)"),
    ),
    "two tracebacks mixed, with the message on a line of its own": (
        f"{MIXED}KeyErrorKeyError: : \n'mask'\n'mask'\n" + torchrun_fails({1: 1, 3: 1}, 4),
        Reading("rank_error", (1, 3), True, f"{BAD_KEY} (on ranks 1, 3)"),
    ),
    "a message that quotes a frame": (
        traceback('ValueError: in File "/work/aug.py", line 5, in flip: too wide', rank=1)
        + torchrun_fails({1: 1}, 2),
        Reading("rank_error", (1,), True, "too wide"),
    ),
    "a cause that was logged before the exception": (
        "[rank2]:[E507 09:00:01.1 shim.cpp:7] Exception in aoti_torch: CUDA out of memory.\n\n"
        + traceback("RuntimeError: API call failed", rank=2),
        Reading("rank_error", (2,), True, "Lower its peak memory"),
    ),
    "a traceback that rich has drawn": (
        "╭──── Traceback (most recent call last) ────╮\n"
        "│ /work/run.py:201 in <module>              │\n"
        "│ ❱ 201 │   train()                         │\n"
        f"╰───────────────────────────────────────────╯\n{BAD_KEY}\n" + torchrun_fails({1: 1}, 2),
        Reading("rank_error", (1,), True, "run.py:201 train()"),
    ),
    "argparse's last words": (
        "usage: run.py [-h]\nrun.py: error: unrecognized arguments: --lr 3\n" * 2
        + torchrun_fails({0: 2, 1: 2}, 2),
        Reading("rank_crash", (), False, "unrecognized arguments: --lr 3", "not in the log"),
    ),
    "a runtime's last words": (
        steps(2)
        + "Memory access fault by GPU node-4 on address 0x7f.\n"
        + torchrun_fails({1: -6}, 4),
        Reading("rank_crash", (1,), True, "Memory access fault by GPU node-4"),
    ),
    "the failed rank's own last words": (
        "[default2]:fatal: no licence\n[default0]:error: cache is stale\n"
        + torchrun_fails({2: 3}, 4),
        Reading("rank_crash", (2,), False, "no licence", "stale"),
    ),
    "an error message that training outlived is not the last words": (
        "error: cache is stale\n" + steps(2) + deepspeed_fails(3),
        Reading("rank_crash", (), False, "step 1", "stale"),
    ),
}
STOPS = {
    "Ctrl-C": (
        steps(5, "09:00") + INTERRUPTS + torchrun_gets(2),
        Reading("rank_crash", (), True, "Ctrl-C", "timeout"),
    ),
    "ranks that exit with a status after Ctrl-C": (
        torchrun_gets(2) + torchrun_fails({1: 1}, 2),
        Reading("rank_crash", (), True, "Ctrl-C"),
    ),
    "a closed terminal": (
        steps(5) + torchrun_gets(1),
        Reading("rank_crash", (), True, "SIGHUP", "hung"),
    ),
    "scancel": (
        steps(5, "09:00") + slurm_cancels("STEP") + slurm_cancels("JOB") + torchrun_gets(15),
        Reading("rank_crash", (), True, "scancel", "hung"),
    ),
    "a time limit": (
        steps(5, "09:00") + slurm_cancels("JOB", " DUE TO TIME LIMIT"),
        Reading("rank_crash", (), True, "time limit", "hung"),
    ),
    "a cancelled step may be another node's failure": (
        steps(5) + slurm_cancels("STEP") + torchrun_gets(15),
        Reading("rank_crash", (), False, "another node"),
    ),
    "ranks that were sent SIGTERM": (
        steps(5) + torchrun_fails({1: -15}, 2),
        Reading("rank_crash", (), False, "who sent the signal"),
    ),
    "a time limit after a long silence": (
        steps(5, "07:43") + slurm_cancels("JOB", " DUE TO TIME LIMIT"),
        Reading("stall", (), False, "nothing for 77 minutes"),
    ),
    "a silence that is only another time zone": (
        steps(5, "07:00") + slurm_cancels("JOB", " DUE TO TIME LIMIT"),
        Reading("rank_crash", (), True, "time limit", "hung"),
    ),
    "Ctrl-C after a long silence": (
        steps(5, "08:43") + torchrun_gets(2) + INTERRUPTS,
        Reading("stall", (1,), False, "barrier holds up rank 0"),
    ),
    "a time limit hours after the timeouts": (
        nccl_start(range(4), 4)
        + timeouts([0, 1, 3], stamp="507 03:10:00")
        + slurm_cancels("JOB", " DUE TO TIME LIMIT"),
        Reading("missing_rank", (2,), False, "rank 2"),
    ),
    "one rank is interrupted, and the others time out": (
        traceback("KeyboardInterrupt", rank=2) + timeouts([0, 1, 3]),
        Reading("rank_error", (2,), True, "rank 2 was interrupted", "out-of-memory"),
    ),
}
ADVICE = {
    "a device that does not exist": (
        traceback("RuntimeError: CUDA error: invalid device ordinal", rank=3),
        Reading("rank_error", (3,), True, "CUDA_VISIBLE_DEVICES", "Xid"),
    ),
    "an index out of range": (
        traceback("RuntimeError: CUDA error: device-side assert triggered", rank=3),
        Reading("rank_error", (3,), True, "index is out of range", "Xid"),
    ),
    "a port in use": (
        traceback(NO_PORT, LAUNCHER),
        Reading("rank_error", (), True, "port 12355 is already in use (in the launcher)", "NCCL"),
    ),
    "a syntax error in a module": (
        traceback("", SCRIPT[:1])
        + '  File "/work/net.py", line 9\n    def f(:\n          ^\nSyntaxError: invalid syntax\n'
        + torchrun_fails({0: 1}, 1),
        Reading("rank_error", (0,), True, "invalid syntax, at work/net.py:9"),
    ),
    "a missing module": (
        traceback("ModuleNotFoundError: No module named 'peft'") + deepspeed_fails(1),
        Reading("rank_error", (), True, "on every node"),
    ),
}
SILENCES = {
    "the other node's ranks write elsewhere": (
        timeouts([4, 5, 7]) + torchrun_fails({4: -6}, 4, first_rank=4),
        Reading("missing_rank", (6,), False, "ranks 0-3 its log is not here"),
    ),
    "a node whose ranks all waited": (
        nccl_start(range(4), 8) + timeouts(range(4)) + torchrun_fails({0: -6}, 4),
        Reading("stall", (), False, "ranks 4-7 is not here"),
    ),
    "a silent node in a log of all nodes": (
        nccl_start(range(8), 8) + timeouts(range(4)) + torchrun_fails({0: -6}, 4),
        Reading("missing_rank", (4, 5, 6, 7), False, "no sign", "is not here"),
    ),
    "a rank that ended well is still missed": (
        nccl_start([0], 4) + timeouts(range(3)) + torchrun_fails({0: -6}, 3),
        Reading("missing_rank", (3,), False, "no sign", "is not here"),
    ),
}
CASES = ENDINGS | STOPS | ADVICE | SILENCES


@pytest.mark.parametrize("case", CASES)
def test_one_launch(read, case):
    text, expected = CASES[case]
    (found,) = read(text)
    assert_reads(found, expected)


def test_a_job_that_only_handled_errors_shows_no_failure(read):
    with pytest.raises(InputError, match="shows no failure"):
        read((UPLOAD_FAILED + steps(10)) * 1000)


def failure_of(rank, **launcher):
    return traceback(OUT_OF_MEMORY, rank=rank) + torchrun_fails({rank: 1}, 4, **launcher)


RELAUNCHES = {
    "two summaries": failure_of(1) + failure_of(2, clock="09:02:00", pid=200),
    "a container with the same process ids": failure_of(1) + failure_of(2, clock="09:02:00"),
    "a restart by one torchrun": failure_of(1, summary=False) + failure_of(2, clock="09:00:30"),
    "a banner": traceback(OUT_OF_MEMORY, rank=1) + BANNER + traceback(OUT_OF_MEMORY, rank=2),
    "training goes on": (
        traceback(OUT_OF_MEMORY, rank=1)
        + deepspeed_fails(1)
        + steps(9)
        + traceback(OUT_OF_MEMORY, rank=2)
    ),
}


@pytest.mark.parametrize("case", RELAUNCHES)
def test_two_launches_are_told_apart(read, case):
    assert [found[0].culprits for found in read(RELAUNCHES[case])] == [(1,), (2,)]


def test_a_rank_ends_only_once_in_a_launch(read):
    first, second = read(traceback(BAD_KEY, rank=0) + traceback(OUT_OF_MEMORY, rank=0))
    assert (first[0].headline[:8], second[0].headline[:11]) == ("KeyError", "OutOfMemory")


def test_two_nodes_summaries_are_one_launch(read):
    lost = traceback(LOST_PEER, in_call("barrier"), 5)
    other_node = lost + torchrun_fails({5: 1}, 4, "09:00:09", first_rank=4, pid=100)
    (found,) = read(BANNER * 2 + failure_of(1) + other_node)
    assert_reads(found, Reading("rank_error", (1,), True, "rank 5 lost a peer"))


@pytest.mark.parametrize(
    ("before", "after"),
    [("1231", "101"), ("228", "301"), ("228", "229"), ("229", "301"), ("930", "1001")],
)
def test_a_hang_may_span_any_midnight(read, before, after):
    text = timeouts([0, 1], stamp=f"{before} 23:59:59") + timeouts([2], stamp=f"{after} 00:00:01")
    (found,) = read(text + timeouts([3], "BROADCAST", f"{after} 00:00:02"))
    assert_reads(found, Reading("collective_mismatch", (3,), True, "broadcast"))


@pytest.fixture
def rank_files(tmp_path):
    for rank in range(4):
        (tmp_path / f"rank_{rank}.log").write_text(nccl_start([rank], 4) + timeouts([rank]))
    return tmp_path / "rank_2.log"


def test_zstd_is_read(rank_files):
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    rank_files.write_bytes(zstd.compress(rank_files.read_bytes()))
    (found,) = verdicts(rank_files.parent)
    assert_reads(found, Reading("transport_stall", (), False, "all 4 ranks", "Not read"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"7z\xbc\xaf\x27\x1c", "packed with 7z"),
        (b"\x1f\x8b\x08\0\0\0\0\0", "truncated gzip"),
        (b"\x28\xb5\x2f\xfd damaged", "zstd"),
        (None, "No such file"),
    ],
)
def test_an_unread_file_is_named_and_its_rank_is_not_blamed(rank_files, content, cause):
    rank_files.unlink()
    if content is None:
        rank_files.symlink_to("purged")
    else:
        rank_files.write_bytes(content)
    ((verdict,),) = verdicts(rank_files.parent)
    assert (verdict.culprits, verdict.proven) == ((), False)
    assert cause in text_of(verdict)
    assert any("Not read" in note and str(rank_files) in note for note in verdict.notes)
