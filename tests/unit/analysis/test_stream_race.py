"""Where a race stands among the findings, and which wait its report asks for."""

import pytest

from pytest_distrepro._model.findings import Kind
from pytest_distrepro._model.records import Access, AccessRunner, Frame, Group, Memory, Race
from pytest_distrepro._model.run import Failure, RankLog, Run, Status
from pytest_distrepro._report.wording import explain

HOST, DEFAULT, SIDE, NCCL = AccessRunner


def race(first=DEFAULT, second=SIDE, memory=Memory.SAME_TENSOR):
    earlier = Access("copy_", True, first, (Frame("train.py", 3),))
    return Race(earlier, Access("sum", False, second, (Frame("train.py", 7),)), memory)


def verdicts(*races, failure=None, **options):
    logs = [
        RankLog(rank, Status.FINISHED, race=each, failure=failure)
        for rank, each in enumerate(races)
    ]
    groups = {"default": Group("default", tuple(range(len(logs))))}
    return explain(Run(logs, groups, backend="nccl", **options))


def test_ranks_with_the_same_race_share_a_finding():
    found = verdicts(race(), None, race(), race(NCCL))
    assert [(each.kind, each.culprits) for each in found] == [
        (Kind.STREAM_RACE, (0, 2)),
        (Kind.STREAM_RACE, (3,)),
    ]
    assert [site.stack[0].line for site in found[1].sites] == [3, 7]
    assert verdicts(race(), race())[0].culprits == ()


@pytest.mark.parametrize(
    ("raised", "kinds"),
    [
        ("AssertionError", ["stream_race", "rank_error"]),
        ("KeyError", ["rank_error", "stream_race"]),
    ],
)
def test_it_explains_a_failed_assertion_and_no_other_error(raised, kinds):
    assert [each.kind for each in verdicts(race(), failure=Failure(raised, ""))] == kinds


def test_it_can_be_switched_off():
    assert verdicts(race(), unchecked=frozenset({Kind.STREAM_RACE})) == []


@pytest.mark.parametrize(
    ("which", "advice"),
    [
        (race(DEFAULT, SIDE), "`side.wait_stream(torch.cuda.default_stream())`"),
        (race(SIDE, DEFAULT), "`torch.cuda.current_stream().wait_stream(side)`"),
        (race(SIDE, NCCL), "`torch.cuda.current_stream().wait_stream(side)`"),
        (race(SIDE, SIDE), "`other_side.wait_stream(side)`"),
        (race(NCCL, DEFAULT), "wait() on the handle from train.py:3, before train.py:7."),
        (race(NCCL, SIDE), "under the side stream"),
        (race(DEFAULT, HOST), "Before train.py:7, call synchronize()"),
        (race(SIDE, DEFAULT, Memory.FREED_EARLY), "record_stream()"),
        (race(DEFAULT, SIDE, Memory.REUSED), "`side.wait_stream("),
    ],
)
def test_the_missing_wait(which, advice):
    assert advice in verdicts(which)[0].advice
