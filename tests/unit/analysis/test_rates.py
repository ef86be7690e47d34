"""Failure rates and their comparison."""

import pytest

from pytest_distrepro._analysis.rates import Tally, rates


def test_equal_rates_are_no_evidence():
    _, arm = rates(Tally("baseline", 10, 3, 3), Tally("arm", 10, 3, 3))
    assert arm["p_value"] == pytest.approx(1)
    assert arm["interval"] == pytest.approx([0.0667, 0.6525], abs=1e-4)
