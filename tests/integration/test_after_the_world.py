"""Under `distrepro run`, the timeout ends when every rank has destroyed its world."""

import pytest

from pytest_distrepro._launch.forkserver.messages import Job
from pytest_distrepro._model.spec import WorldSpec
from pytest_distrepro._rank.bodies import Script

SCRIPT = """\
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
if rank == 0:
    {}
"""
JOIN_ALONE = "dist.init_process_group('gloo', f'file://{__file__}.store', rank=0, world_size=2)"


@pytest.mark.parametrize(
    ("afterwards", "may_outlive_world", "passes"),
    [
        ("time.sleep(4)", True, True),
        ("time.sleep(600)", False, False),
        ("raise ValueError", True, False),
        (JOIN_ALONE, True, False),
    ],
)
def test_what_a_rank_does_afterwards(launcher, tmp_path, afterwards, may_outlive_world, passes):
    (path := tmp_path / "train.py").write_text(SCRIPT.format(afterwards))
    job = Job(Script(path, ()), may_outlive_world=may_outlive_world)
    outcome = launcher.run(WorldSpec(2, init=False, timeout=3), job, lambda *_: None)
    assert (not outcome.errors) == passes, outcome.report
