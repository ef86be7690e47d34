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
TIMEOUTS = {"gloo": 1800, "nccl": 600}  # Seconds until torch itself would say something.


def one_rank_too_many():
    dist.barrier()
    print(time.monotonic())
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1))


def crossed_groups():
    """Every host runs ahead to its end, so only the order on the GPUs shows the hang."""
    groups = [dist.new_group() for _ in range(2)]
    for group in groups + groups[:: -1 if dist.get_rank() == 0 else 1]:
        dist.all_reduce(torch.ones(1, device="cuda"), group=group)
    print(time.monotonic())


def many_groups(count):
    for _ in range(count):
        dist.all_reduce(torch.ones(1), group=(group := dist.new_group()))
        dist.destroy_process_group(group)


def verdict_seconds(launcher, spec, program, kind):
    """From the last rank's last collective until the verdict is in hand and the ranks are gone."""
    times = []
    outcome = launcher.run(spec, Job(Call.of(program)), lambda *said: times.append(float(said[2])))
    assert outcome.findings[0].kind == kind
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
        for spec, *bug in (
            (WorldSpec(8), one_rank_too_many, "missing_rank"),
            (WorldSpec(32), one_rank_too_many, "missing_rank"),
            (WorldSpec(8, "nccl", virtual=True), crossed_groups, "group_cycle"),
        ):
            seconds = statistics.median(
                verdict_seconds(launcher, spec, *bug) for _ in range(ROUNDS)
            )
            share = f"1/{TIMEOUTS[spec.backend] / seconds:.0f} of torch's timeout"
            where = "virtual GPUs" if spec.virtual else spec.backend
            print(f"{spec.size} ranks on {where}: verdict in {seconds:.2f} s, {share}")
        for count in (50, 500, 2000):
            start = time.process_time()
            assert not launcher.run(WorldSpec(2), Job(Call.of(many_groups, count))).findings
            print(f"{count} groups: {time.process_time() - start:.2f} s of the supervisor's CPU")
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
