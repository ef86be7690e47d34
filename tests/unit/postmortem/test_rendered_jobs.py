"""One job gives one verdict, whatever launched it and however its lines were mixed."""

from random import Random
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_distrepro._postmortem import files
from pytest_distrepro._postmortem.diagnosis import explain
from pytest_distrepro._postmortem.reading import read_runs

from . import lines

LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:9"
NOISE = [
    "\n",
    "Epoch: 3\n",
    "INFO: the cache is warm\n",
    "wandb: ERROR the network is slow, will try again\n",
    " 41%|████      | 82/200 [00:41<00:59,  2.00it/s]\r",
    "/work/run.py:8: FutureWarning: this will raise an error in a later version\n",
    "x" * 9000 + "\n",
    lines.steps(3),
]
HANDLED = [
    lines.traceback("TimeoutError: the bucket is slow", lines.CAUGHT),
    "Exception ignored in: <function Loader.__del__>\n" + lines.traceback("OSError", lines.CAUGHT),
    "CUDA out of memory, so this batch is skipped\n",
]


class Job(NamedTuple):
    """What each rank prints as the job ends, and the exit code of each that fails by itself."""

    outputs: dict
    failed: dict
    verdict: tuple
    stop: int = 0  # The signal that the launcher gets.


def raises(size, odd, has_prefix):
    text = lines.traceback("KeyError: 'mask'", rank=odd if has_prefix else None)
    return Job({odd: text}, {odd: 1}, ("rank_error", (odd,)))


def raises_and_peers_follow(size, odd, has_prefix):
    outputs = {r: lines.traceback(LOST_PEER, lines.in_call("barrier"), r) for r in range(size)}
    outputs[odd] = lines.traceback("KeyError: 'mask'", rank=odd)
    return Job(outputs, {odd: 1} | dict.fromkeys(range(size), 1), ("rank_error", (odd,)))


def is_killed(size, odd, has_prefix):
    return Job({}, {odd: -9}, ("rank_crash", (odd,)))


def exits(size, odd, has_prefix):
    return Job({odd: "fatal: no licence\n"}, {odd: 3}, ("rank_crash", (odd,)))


def disagrees(size, odd, has_prefix):
    outputs = {rank: lines.timeouts([rank]) for rank in range(size)}
    outputs[odd] = lines.timeouts([odd], "BROADCAST")
    return Job(outputs, {0: -6}, ("collective_mismatch", (odd,)))


def stays_away(size, odd, has_prefix):
    outputs = {rank: lines.timeouts([rank]) for rank in range(size) if rank != odd}
    return Job(outputs, {min(outputs): -6}, ("missing_rank", (odd,)))


def is_interrupted(size, odd, has_prefix):
    outputs = {}
    for rank in range(size):
        frames = lines.SCRIPT if rank == odd else lines.in_call("all_reduce")
        outputs[rank] = lines.traceback("KeyboardInterrupt", frames, rank if has_prefix else None)
    return Job(outputs, {}, ("rank_crash", ()), stop=2)


def torchrun_ends(job, size):
    return lines.torchrun_gets(job.stop) if job.stop else lines.torchrun_fails(job.failed, size)


def srun_ends(job, size):
    if job.stop:
        return lines.slurm_cancels("JOB")
    how = {-9: "Killed", -6: "Aborted (core dumped)"}
    return "".join(
        f"srun: error: oak: task {rank}: {how.get(code, f'Exited with exit code {code}')}\n"
        for rank, code in job.failed.items()
    )


# For each launcher: the label of a rank's lines, the label of its own, and how it reports the end.
LAUNCHERS = {
    "torchrun": ("", "", torchrun_ends),
    "torchrun --tee": ("[default{}]:", "", torchrun_ends),
    "torchrun under srun --label": ("0: ", "0: ", torchrun_ends),
    "torchrun in Kubernetes": (*["2026-05-07T09:00:00.5Z stderr F "] * 2, torchrun_ends),
    "srun": ("", "", srun_ends),
    "srun --label": ("{}: ", "", srun_ends),
}
JOBS = [raises, raises_and_peers_follow, is_killed, exits, disagrees, stays_away, is_interrupted]


def mixed(outputs, random):
    """Mix the ranks' lines, and keep each rank's in their order."""
    queues = [text.splitlines(keepends=True) for text in outputs]
    text = ""
    while queues := [queue for queue in queues if queue]:
        text += random.choice(queues).pop(0)
    return text


@pytest.mark.parametrize("launcher", LAUNCHERS)
@settings(max_examples=35, derandomize=True, deadline=None, database=None)
@given(
    make_job=st.sampled_from(JOBS),
    size=st.integers(3, 8),
    has_prefix=st.booleans(),
    launches=st.integers(1, 3),
    noisiness=st.integers(0, 12),
    chunk=st.sampled_from([3000, 1 << 19]),
    random=st.integers().map(Random),
)
def test_the_verdict_is_the_jobs(
    tmp_path_factory, launcher, make_job, size, has_prefix, launches, noisiness, chunk, random
):
    ranks_label, own_label, ends = LAUNCHERS[launcher]
    text, expected = "", []
    for launch in range(launches):
        job = make_job(size, random.randrange(size), has_prefix)
        early, late = [], []
        for rank in range(size):
            label = ranks_label.format(rank)
            noise = random.choices(NOISE, k=random.randint(0, noisiness))
            early.append(lines.labelled(label, lines.nccl_start([rank], size) + "".join(noise)))
            last = job.outputs.get(rank) or "".join(noise[:2])
            late.append(lines.labelled(label, last))
        handled = "".join(random.choices(HANDLED, k=noisiness // 3)) + lines.steps(2)

        text += "nohup: ignoring input\n" + mixed(early, random)
        text += lines.labelled(ranks_label.format(random.randrange(size)), handled)
        end = mixed(late, random) + lines.labelled(own_label, ends(job, size))
        text += end.replace("09:00:", f"09:{launch * 15:02}:")
        expected.append(job.verdict)

    path = tmp_path_factory.getbasetemp() / "rendered.log"
    path.write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_CHUNK", chunk)
        found = [explain(run) for _, run in read_runs([path])]
    assert [[(each.kind, each.culprits) for each in run] for run in found] == [
        [e] for e in expected
    ]
