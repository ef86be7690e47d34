"""Generated schedules get the same verdict on real ranks as on paper."""

import schedules
from hypothesis import given, settings

from pytest_distrepro import DistReproError
from pytest_distrepro._analysis.diagnosis import diagnose


def verdict(findings):
    return (findings[0].kind, list(findings[0].culprits)) if findings else None


@settings(max_examples=12)
@given(
    schedule=schedules.valid(4)
    | schedules.mutated([*schedules.CHANGES, "drop", "add"], most_ranks=4)
    | schedules.mutated(["drop"], transfers=True, most_ranks=4)
)
def test_real_ranks_agree_with_the_paper(schedule, dist_run):
    expected = diagnose(schedules.on_paper(schedule))
    try:
        dist_run(schedules.on_real_ranks, schedule, ranks=len(schedule.programs), backend="gloo")
        found = []
    except DistReproError as error:
        found = error.findings
    assert [finding.kind for finding in found[:1]] == [finding.kind for finding in expected]
    if found and found[0].kind == "collective_mismatch":
        assert verdict(found) == verdict(expected)
