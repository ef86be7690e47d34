"""How soon a verdict comes, and how the analysis grows with the world."""

import statistics
import time

import torch
import torch.distributed as dist

from pytest_distrepro._analysis.diagnosis import diagnose
from pytest_distrepro._launch.forkserver.messages import Job
from pytest_distrepro._launch.launcher import Launcher
from pytest_distrepro._model.records import Collective, Frame, Group
from pytest_distrepro._model.run import RankLog, Run, Status
from pytest_distrepro._model.spec import WorldSpec
from pytest_distrepro._rank.bodies import Call

ROUNDS, RECORDS = 5, 2000
GLOO_TIMEOUT = 1800  # Seconds until torch itself would say something.


def one_rank_too_many():
    dist.barrier()
    print(time.monotonic())
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1))


def verdict_seconds(launcher, size):
    """From the last rank's last collective until the verdict is in hand and the ranks are gone."""
    times = []
    job = Job(Call.of(one_rank_too_many))
    outcome = launcher.run(WorldSpec(size), job, lambda _, __, line: times.append(float(line)))
    assert outcome.findings[0].kind == "missing_rank"
    return time.monotonic() - max(times)


def large_run(size):
    """Two groups a rank. Records are shared between ranks no more than their stacks are."""
    groups = {f"{n}": Group(f"{n}", tuple(range(n, n + 8))) for n in range(0, size, 8)}
    groups["default"] = Group("default", tuple(range(size)))
    stacks = [(Frame("train.py", line),) for line in range(50)]
    logs = []
    for rank in range(size):
        names = "default", str(rank - rank % 8)
        step = [
            Collective("all_reduce", names[n % 2], n, n, "float32", stack=stack)
            for n, stack in enumerate(stacks)
        ]
        logs.append(RankLog(rank, Status.FINISHED, records=step * (RECORDS // len(step))))
    return Run(logs, groups)


def main():
    with Launcher() as launcher:
        for size in (8, 32):
            seconds = statistics.median(verdict_seconds(launcher, size) for _ in range(ROUNDS))
            share = f"1/{GLOO_TIMEOUT / seconds:.0f} of gloo's timeout"
            print(f"{size} ranks: verdict in {seconds:.2f} s, {share}")
    for size in (256, 512, 1024):
        run = large_run(size)
        start = time.perf_counter()
        assert diagnose(run) == []
        healthy = time.perf_counter() - start
        run.ranks[5].records[-2] = Collective("barrier")
        assert diagnose(run)[0].culprits == (5,)
        faulty = time.perf_counter() - start - healthy
        each = max(healthy, faulty) / size / RECORDS * 1e6
        times = f"{healthy:.1f} s healthy, {faulty:.1f} s faulty"
        print(f"{size} ranks x {RECORDS}: {times}, {each:.1f} us a record")


if __name__ == "__main__":
    main()
