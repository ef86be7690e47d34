"""Watchdog logs. All are synthetic, in the formats of torch 2.1 to 2.14."""

import gzip
import re
import textwrap

import pytest
from folders import DATA
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_distrepro._model.errors import InputError
from pytest_distrepro._postmortem import files
from pytest_distrepro._postmortem.diagnosis import explain
from pytest_distrepro._postmortem.reading import read_runs
from pytest_distrepro._postmortem.stuck import stuck_ops

LOGS = DATA / "logs"
SAMPLES = {
    "all_joined.log": ("transport_stall", (), False),
    "old_format_mismatch.log": ("collective_mismatch", (0,), True),
    "slurm_progress_bar.log": ("missing_rank", (2,), False),
    "pasted_excerpt.txt": ("stall", (), False),
}
DEFAULT = "ID 0 PG GUID 0(default_pg)"
UNSET = 2**64 - 1
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def prefix(rank, hour=10):
    return f"[rank{rank}]:[E304 {hour:02}:15:09.120034455 ProcessGroupNCCL.cpp:688]"


def work(local, seq=50, op="ALLREDUCE", sizes=(64, 64), ran=600031):
    return (
        f"[Rank {local}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq},"
        f" OpType={op}, NumelIn={sizes[0]}, NumelOut={sizes[1]}, Timeout(ms)=600000) ran for {ran}"
        " milliseconds before timing out.\n"
    )


def timeout(rank, seq=50, *, local=None, group=DEFAULT, enqueued=None, hour=10, **call):
    local = rank if local is None else local
    head, pg = prefix(rank, hour), f"[PG {group} Rank {local}]"
    quoted = f"{pg} Process group watchdog thread terminated with exception: "
    quoted += work(local, seq, **call)
    return (
        f"{head} {work(local, seq, **call)}"
        f"{head} {pg}  failure detected by watchdog at work sequence id: {seq} PG status:"
        f" last enqueued work: {enqueued or seq}, last completed work: {seq - 1}\n"
        f"{head} {quoted}terminate called after throwing an instance of 'c10::DistBackendError'\n"
        f"  what():  {quoted}"
    )


def signalled(rank, enqueued, completed):
    return (
        f"{prefix(rank)} [PG {DEFAULT} Rank {rank}] Received a dump signal due to a collective"
        " timeout from  rank 0 and we will try our best to dump the debug info. Last enqueued NCCL"
        f" work: {enqueued}, last completed NCCL work: {completed}.This is most likely caused by\n"
    )


def timeouts(ranks, *arguments, **options):
    return "".join(timeout(rank, *arguments, **options) for rank in ranks)


def old(local, **call):
    return f"[E ProcessGroupNCCL.cpp:475] {work(local, **call)}"


def nranks(size):
    return f"n1:7:7 [0] NCCL INFO comm 0x5a10 rank 0 nranks {size} cudaDev 0 - Init COMPLETE\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def read(*contents, ranks=None):
        folder = tmp_path_factory.mktemp("logs")
        for number, content in enumerate(contents):
            data = content if isinstance(content, bytes) else content.encode()
            (folder / f"node{number}.log").write_bytes(data)
        return [run for _, run in read_runs([folder], ranks)]

    return read


def verdict(run):
    (finding,) = explain(run)
    return finding.kind, finding.culprits, finding.proven


def each_line(change):
    return lambda data: b"".join(map(change, data.splitlines(keepends=True)))


def quoted(text, width):
    return "".join(
        f"> {part}\n" for line in text.splitlines() for part in textwrap.wrap(line, width)
    )


DISGUISES = {
    "plain": lambda data: data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "spacing": lambda data: data.replace(b" ", b" \t "),
    "no-break spaces": lambda data: data.replace(b" ", "\xa0".encode()),
    "run together": lambda data: data.replace(b"\n", b""),
    "gzip": gzip.compress,
    "twice": lambda data: data * 2,
    "stray bytes": lambda data: b"\xff\x00\xfe" + data.replace(b", ", b",\x00\xc3 "),
    "grep colours": lambda data: re.sub(rb"NCCL|Rank", b"\x1b[01;31m\x1b[K\\g<0>\x1b[m", data),
    "slurm": each_line(lambda line: b"12: " + line),
    "timestamps": each_line(lambda line: b"2026-03-04T10:15:09.120Z stderr F " + line),
    "mpirun": each_line(lambda line: b"[1,7]<stderr>:" + line),
    "ray": each_line(lambda line: b"(RayTrainWorker pid=61, ip=10.0.0.2) " + line),
    "quoted": each_line(lambda line: b"> " + line),
    "word wrap": each_line(lambda line: textwrap.fill(line.decode(), 60).encode() + b"\n"),
    "wrapped, then quoted": each_line(lambda line: quoted(line.decode(), 60).encode()),
}


@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("name", SAMPLES)
def test_samples_read_the_same_however_they_were_saved(read, name, disguise):
    data = (LOGS / name).read_bytes()
    (clean,), (run,) = read(data), read(DISGUISES[disguise](data))
    assert verdict(run) == SAMPLES[name]
    assert explain(run) == explain(clean)


def test_an_excerpt_gives_its_message_and_says_what_to_collect():
    ((_, run),) = read_runs([LOGS / "pasted_excerpt.txt"])
    ((record, group_size, _),) = stuck_ops(run)
    assert (record.op, record.numel_in, record.numel_out) == ("reduce_scatter", 1055232, 131904)
    assert group_size == 8
    (finding,) = explain(run)
    assert finding.sites == []
    assert "too little evidence" in finding.headline
    assert "TORCH_FR_BUFFER_SIZE" in finding.advice


TP = "ID 2 PG GUID 7(mesh_tp)"
GATHER = {"op": "_ALLGATHER_BASE", "sizes": (10, 40)}
BATCH = {"op": "COALESCED", "sizes": (UNSET, UNSET)}
DESYNC = (
    "\t - [0] Timeout at collective: ALLREDUCE, #50\n"
    "\t - To our best knowledge, the lagging/dead/mismatched ranks that caused the desync are:\n"
    "\t     [2] finished collective #49, but didn't join collective #50 (count from 1)\n"
    "\t - Snapshot of ranks' latest states:\n"
    "\t   #49 finished ranks:\n\t     [2] finished BROADCAST\n"
    "\t   #50 started ranks:\n\t     [0, 1, 3] started ALLREDUCE\n"
)
OUT_OF_MEMORY = (
    "[rank3]: Traceback (most recent call last):\n[rank3]: torch.OutOfMemoryError: oom\n"
)
CASES = {
    "a size differs": (
        timeouts([0, 1, 3]) + timeout(2, sizes=(65, 65)),
        ("collective_mismatch", (2,), True),
    ),
    "global ranks and no group, as in torch 2.2": (
        "".join(f"[rank{r}]:" + old(r, sizes=(1 + (r == 1),) * 2) for r in range(3)),
        ("collective_mismatch", (1,), True),
    ),
    "a tie blames nobody": (
        timeout(0) + timeout(1, op="BROADCAST"),
        ("collective_mismatch", (), True),
    ),
    "a status proves an absence": (
        timeouts([0, 1, 2]) + signalled(3, 49, 49),
        ("missing_rank", (3,), True),
    ),
    "a rank that never communicated": (
        timeouts([0, 1, 2], 1) + signalled(3, -1, -1),
        ("missing_rank", (3,), True),
    ),
    "the only rank present is the culprit": (
        timeout(0) + "".join(signalled(rank, 49, 49) for rank in (1, 2, 3)),
        ("missing_rank", (0,), True),
    ),
    "a proven absence outweighs a silence": (
        timeouts([0, 2, 4]) + signalled(3, 49, 49),
        ("missing_rank", (3,), True),
    ),
    "a rank joined and its call is not shown": (
        nranks(3) + timeouts([0, 1]) + signalled(2, 50, 49),
        ("transport_stall", (), False),
    ),
    "the last rank may be missing unseen": (timeouts(range(7)), ("transport_stall", (), False)),
    "nccl's own count shows it": (nranks(8) + timeouts(range(7)), ("missing_rank", (7,), False)),
    "so does an all-gather": (timeouts(range(3), **GATHER), ("missing_rank", (3,), False)),
    "one rank of many": (timeout(5), ("stall", (), False)),
    "the second rank alone": (timeout(1), ("stall", (), False)),
    "one rank of two": (nranks(2) + timeout(1), ("missing_rank", (0,), False)),
    "one rank alone": (timeout(0), ("stall", (), False)),
    "a rank is one behind": (
        timeouts([0, 1, 3]) + timeout(2, 49),
        ("missing_rank", (2,), False),
    ),
    "a rank is one behind, with more enqueued": (
        timeouts([0, 1, 3]) + timeout(2, 49, enqueued=55),
        ("missing_rank", (2,), False),
    ),
    "subgroup culprits are global ranks": (
        timeout(4, local=0, group=TP)
        + timeout(5, local=1, group=TP, op="BROADCAST")
        + timeout(6, local=2, group=TP),
        ("collective_mismatch", (5,), True),
    ),
    "a strided subgroup's silent member": (
        "".join(timeout(1 + 2 * at, local=at, group=TP, **GATHER) for at in (0, 1, 3)),
        ("missing_rank", (5,), False),
    ),
    "two groups at one number do not conflict": (
        timeouts(range(4), group="ID 1 PG GUID 1", **GATHER)
        + "".join(timeout(4 + at, local=at, group=TP) for at in range(4)),
        ("transport_stall", (), False),
    ),
    "nor where each process numbers its own": (
        "".join(timeout(r, local=r % 2, group="1", sizes=(r // 2 + 1,) * 2) for r in range(4)),
        ("transport_stall", (), False),
    ),
    "nor where ranks are only local": (
        old(0) + old(1, op="BROADCAST") + old(0, op="BROADCAST") + old(1),
        ("transport_stall", (), False),
    ),
    "waits lead into another group": (
        timeouts([0, 1])
        + "".join(signalled(rank, 49, 49) for rank in range(2, 6))
        + "".join(timeout(2 + at, 9, local=at, group=TP, **GATHER) for at in range(3)),
        ("missing_rank", (5,), False),
    ),
    "a send and a receive are no mismatch": (
        timeout(0, op="SEND") + timeout(1, op="RECV"),
        ("p2p_deadlock", (), False),
    ),
    "one receive says little": (timeout(1, op="RECV"), ("stall", (), False)),
    "a transfer's number is not a collective's": (
        timeouts([0, 1, 2]) + timeout(3, op="RECV"),
        ("missing_rank", (3,), False),
    ),
    "batches without sizes": (timeouts([0, 1], **BATCH), ("p2p_deadlock", (), False)),
    "coalesced all-gathers": (
        timeouts([0, 1, 2], op="COALESCED", sizes=(8, 32))
        + timeout(3, op="COALESCED", sizes=(9, 36)),
        ("collective_mismatch", (3,), True),
    ),
    "uneven all-to-all is legal": (
        nranks(3) + "".join(timeout(r, op="ALLTOALL_BASE", sizes=(9, 3 + 6 * r)) for r in range(3)),
        ("transport_stall", (), False),
    ),
    "a desync report": (timeout(0) + DESYNC, ("missing_rank", (2,), True)),
    "a desync report alone": (DESYNC, ("missing_rank", (2,), True)),
    "a desync report on a subgroup": (
        timeout(4, local=0, group=TP) + DESYNC + timeout(5, local=1, group=TP),
        ("missing_rank", (6,), True),
    ),
    "a desync report of ranks that never joined": (
        timeouts([0, 1, 2], 1) + "\t - [0] Timeout at collective: ALLREDUCE, #1\n\t - To our best"
        " knowledge, ranks [3] are the lagging ranks that caused this timeout.",
        ("missing_rank", (3,), True),
    ),
    "an exception is the cause": (OUT_OF_MEMORY + timeouts(range(3)), ("rank_error", (3,), True)),
    "but not one from the run before": (
        OUT_OF_MEMORY + "ChildFailedError: \n" + timeouts(range(4), **GATHER),
        ("transport_stall", (), False),
    ),
    "later ops of a watchdog that does not abort": (
        timeouts(range(4), enqueued=52, **GATHER) + timeouts(range(4), 51, enqueued=52),
        ("transport_stall", (), False),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_verdict(read, case):
    text, expected = CASES[case]
    (run,) = read(text)
    assert verdict(run) == expected
    assert "outside communication" not in explain(run)[0].message


def test_the_jobs_size_can_be_given(read):
    assert verdict(*read(timeouts(range(7)), ranks=8)) == ("missing_rank", (7,), False)
    assert verdict(*read(timeouts(range(7)), ranks=7)) == ("transport_stall", (), False)
    with pytest.raises(InputError, match="at least 7 ranks"):
        read(timeouts(range(7)), ranks=4)


def test_one_run_may_span_files(read):
    runs = read(timeouts([0, 1]), "no hang here\n" + nranks(4), timeout(2), signalled(3, 49, 49))
    assert list(map(verdict, runs)) == [("missing_rank", (3,), True)]


def test_runs_in_one_log_are_kept_apart(read):
    first, second = ("missing_rank", (1,), False), ("missing_rank", (2,), False)
    by_time = timeouts([0, 2, 3]) + timeouts([1, 0, 3], hour=12, ran=600002)
    assert list(map(verdict, read(by_time))) == [first, second]
    by_launch = "".join(map(old, [0, 2, 3])) + "ChildFailedError: \n"
    by_launch += "".join(old(rank, seq=7) for rank in (1, 0, 3))
    assert list(map(verdict, read(by_launch))) == [first, second]
    by_repeat = timeouts([0, 2, 3]) + timeouts([0, 1, 3], 900)
    assert list(map(verdict, read(by_repeat))) == [first, second]


def test_runs_in_which_different_ranks_hang_are_no_mismatch(read):
    later = timeouts([1, 2], op="BROADCAST", hour=12)
    assert len(read(timeout(0) + "ChildFailedError: \n" + later)) == 2
    assert len(read(timeout(0), later.replace("[E304", "[E309"))) == 2
    assert len(read(timeout(0), later)) == 1


def at(clock, text):
    return text.replace("10:15:09", clock)


@pytest.mark.parametrize(
    ("clock", "expected"),
    [
        ("10:15:50", ("transport_stall", (), False)),
        ("10:19:00", ("transport_stall", (), False)),  # The others were still waiting.
        ("10:24:50", ("stall", (2,), False)),
        ("10:30:09", ("stall", (2,), False)),
        ("15:45:10", ("transport_stall", (), False)),  # Another time zone, perhaps.
    ],
)
def test_a_rank_that_came_after_the_timeout_is_a_suspect(read, clock, expected):
    (run,) = read(timeouts([0, 1, 3], **GATHER) + at(clock, timeout(2, **GATHER)))
    assert verdict(run) == expected
    assert explain(run)[0].headline.startswith("suspected: ") == (clock > "10:19:00")


def test_calls_far_apart_in_time_never_prove_a_mismatch(read):
    first, other = timeouts([1, 2, 3]), timeout(0, op="BROADCAST")
    assert len(read(first + at("13:45:09", other))) == 2
    assert len(read(first, at("13:37:00", other))) == 2
    assert verdict(*read(first, at("13:15:09", other))) == ("collective_mismatch", (0,), False)
    assert verdict(*read(first + at("10:31:00", other))) == ("collective_mismatch", (0,), False)


def test_a_run_may_span_the_end_of_a_short_month(read):
    before = timeouts([0, 1], **GATHER).replace("E304 10:15:09", "E430 23:59:59")
    after = timeouts([2, 3], **GATHER).replace("E304 10:15:09", "E501 00:00:01")
    assert verdict(*read(before + after)) == ("transport_stall", (), False)


def summary(rank, code, clock="10:05:00"):
    return (
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \nFailures:\n[1]:\n"
        f"  time : 2026-03-04_{clock}\n  host : n0\n  rank : 1 (local_rank: 1)\n"
        f"  exitcode : -9 (pid: 6)\nRoot Cause (first observed failure):\n[0]:\n"
        f"  time      : 2026-03-04_{clock}\n  host : n1\n  rank : {rank} (local_rank: 0)\n"
        f"  exitcode  : {code} (pid: 7)\n  error_file: <N/A>\n"
    )


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("", summary(3, -9), ("rank_crash", (3,), True)),
        (summary(3, -11), "", ("rank_crash", (3,), True)),
        ("", quoted(summary(3, -9), 30), ("rank_crash", (3,), True)),
        ("", summary(3, 1), ("rank_crash", (3,), False)),
        (OUT_OF_MEMORY, summary(3, 1), ("rank_error", (3,), True)),
        ("", summary(3, -6), ("rank_crash", (3,), False)),
        ("", summary(3, -6, "10:16:10"), ("missing_rank", (3,), False)),  # Its watchdog's.
        ("", summary(3, -15), ("missing_rank", (3,), False)),
        ("", summary(1, -9), ("missing_rank", (3,), False)),  # It lived to time out.
    ],
    ids=range(9),
)
def test_the_launchers_root_cause(read, before, after, expected):
    assert verdict(*read(before + timeouts(range(3), **GATHER) + after)) == expected


def test_a_death_hours_before_a_hang_is_another_run(read):
    runs = read(summary(3, -9, "04:00:00") + timeouts(range(3), **GATHER))
    assert list(map(verdict, runs)) == [("rank_crash", (3,), True), ("missing_rank", (3,), False)]


def test_a_kill_needs_no_timeout(read):
    (run,) = read(summary(2, -9))
    assert verdict(run) == ("rank_crash", (2,), True)
    assert "out-of-memory killer on n1" in explain(run)[0].message


def test_a_rank_that_waits_nowhere_is_suspected_of_holding_up_unnamed_groups(read):
    (run,) = read(
        timeout(1, local=0, group=TP, **GATHER)
        + timeout(2, local=2, group="ID 3 PG GUID 9(mesh_dp)")
        + timeout(5, local=1, group="ID 4 PG GUID 8(mesh_pp)")
        + signalled(3, 5, 5)
    )
    assert verdict(run)[::2] == ("missing_rank", False)
    assert "mesh_tp (rank 1 and 3 more)" in explain(run)[0].message
    (run,) = read(timeout(2, local=1, group=TP) + signalled(3, 5, 5))
    assert verdict(run) == ("missing_rank", (3,), False)
    assert "mesh_tp (rank 2 and at least 1 more)" in explain(run)[0].message


def test_a_headline_counts_the_ranks_stuck_in_other_groups(read):
    (run,) = read("".join(f"[rank{r}]:" + old(r % 4, **GATHER) for r in range(8)))
    assert explain(run)[0].headline == (
        "suspected: all of group unnamed 1 (ranks 0-3) joined the all_gather, and none finished"
        " it; ranks 4-7 are stuck in other groups"
    )


def test_nccls_first_warning_is_quoted(read):
    warning = "gpu-7:77:99 [2] transport/net_ib.cc:1698 NCCL WARN NET/IB : status={}\n"
    (run,) = read(warning.format(12) + warning.format(5) + timeouts(range(4), **GATHER))
    assert explain(run)[0].notes[-1] == "NCCL's first warning, on gpu-7: NET/IB : status=12"


@pytest.mark.parametrize("width", range(40, 100, 7))
def test_a_quoted_status_survives_any_wrap(read, width):
    text = quoted(timeouts([0, 1, 2]) + signalled(3, 49, 49), width)
    assert verdict(*read(text)) == ("missing_rank", (3,), True)


def test_runs_are_matched_up_across_files(read):
    logs = [timeout(r) * (r != 1) + timeout(r, 9, hour=12) * (r != 2) for r in range(4)]
    assert [verdict(run)[1] for run in read(*logs)] == [(1,), (2,)]


def test_nccl_version_and_plugin(read):
    (run,) = read(
        "NCCL version 2.29.7+cuda12.9\n"
        "n1:7:7 [0] NCCL INFO NET/Plugin: Loaded net plugin Libfabric (v8)\n"
        "n1:7:7 [0] NCCL INFO NET/OFI Initializing aws-ofi-nccl 1.6.0\n"
        "n1:7:7 [0] NCCL INFO Using network AWS Libfabric\n" + timeout(0)
    )
    assert run.environment == {
        "nccl": "2.29.7+cuda12.9",
        "plugin": "aws-ofi-nccl 1.6.0",
        "network": "AWS Libfabric",
    }


def test_the_failed_collectives_stack_gives_the_line(read):
    (run,) = read(
        timeout(0)
        + timeout(1, op="BROADCAST")
        + f"{prefix(1)} Stack trace of the failed collective: \n"
        "#0 broadcast from /env/site-packages/torch/distributed/distributed_c10d.py:2800\n"
        "#1 save from /home/my job/train.py:41\n#2 <module> from /home/my job/train.py:90\n\n"
    )
    assert explain(run)[0].line[:3] == ("/home/my job/train.py", 41, "save")


@seeded
@given(
    order=st.integers(3, 9).flatmap(lambda size: st.permutations(range(size))),
    width=st.integers(30, 300),
    noise=st.text("abc 0123456789%|█\r\n:", max_size=3000),
    chunk=st.integers(500, 5000),
)
def test_the_odd_rank_is_found_through_noise_wrapping_and_chunking(
    read, order, width, noise, chunk
):
    odd = order[len(noise) % len(order)]
    lines = "".join(timeout(r, sizes=(123456 + (r == odd),) * 2) for r in order).splitlines()
    wrapped = (re.sub(f"(.{{{width}}})", "\\1\n", line) for line in lines)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_CHUNK", chunk)
        (run,) = read(f"\n{noise}".join(wrapped))
    assert verdict(run) == ("collective_mismatch", (odd,), True)
    assert len(explain(run)[0].sites) == len(order)


@settings(seeded, max_examples=200)
@given(data=st.data())
def test_any_jumble_gets_a_verdict_or_one_line(read, data):
    lines = [line for text, _ in CASES.values() for line in text.splitlines(keepends=True)]
    text = "".join(data.draw(st.lists(st.sampled_from(lines), min_size=1, max_size=12)))
    text = text[: len(text) - data.draw(st.integers(0, 100))]
    try:
        said = [explain(run)[0].headline for run in read(text)]
    except InputError as error:
        said = [str(error)]
    assert said
    assert not any("\n" in line for line in said)
