"""Failure rates and their comparison."""

import pytest

from pytest_distrepro._trials.repeats.rates import Tally, rates


def test_equal_rates_are_no_evidence():
    _, arm = rates(Tally("baseline", 10, 3, 3), Tally("arm", 10, 3, 3))
    assert arm["p_value"] == pytest.approx(1)
    assert arm["interval"] == pytest.approx([0.0667, 0.6525], abs=1e-4)


# The expected values are those of scipy 1.17's `binomtest` and `fisher_exact`.
@pytest.mark.parametrize(
    ("failures", "runs", "expected"),
    [
        (0, 1, [0, 0.975]),
        (6, 6, [0.54074187, 1]),
        (1, 20, [0.0012650895, 0.24873276]),
        (17, 40, [0.27042903, 0.59109942]),
        (700, 5000, [0.13049442, 0.14992796]),
    ],
)
def test_intervals_are_clopper_and_pearsons(failures, runs, expected):
    (tally,) = rates(Tally("baseline", runs, failures=failures))
    assert tally["interval"] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("baseline", "arm", "expected"),
    [
        ((6, 6), (0, 6), 0.0021645022),
        ((0, 5), (0, 5), 1),
        ((1, 10), (11, 14), 0.0027594562),
        ((9, 20), (3, 7), 1),
        ((300, 2000), (240, 1900), 0.032954418),
    ],
)
def test_p_is_fishers(baseline, arm, expected):
    tallies = [Tally("", runs, failures=failures) for failures, runs in (baseline, arm)]
    assert rates(*tallies)[1]["p_value"] == pytest.approx(expected, rel=1e-6)


def test_each_arm_gets_one_line():
    baseline = Tally("baseline", 6, hangs=1, failures=2, failing_seeds=[4, 4])
    arms = Tally("same", 6, skips=1, same_as_baseline=True), Tally("idle", skips=6)
    assert [each["summary"] for each in rates(baseline, *arms)] == [
        "baseline: failed in 2 of 6, 1 by hanging (95% interval 4.3% to 77.7%); with --dist-seed 4",
        "same: hung in 0 of 6 (95% interval 0.0% to 45.9%), p = 0.45 against the baseline,"
        " 1 more skipped, which has these variables too; that is no proof of health",
        "idle: never ran (6 skipped)",
    ]
