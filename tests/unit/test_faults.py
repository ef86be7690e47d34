"""How injected faults are declared."""

import pytest

from pytest_distrepro import faults


@pytest.mark.parametrize(
    ("selectors", "says"),
    [
        ({"op": "allreduce"}, "op must be one of all_gather"),
        ({"at": 0}, "counted from 1"),
        ({"ranks": []}, "a rank or a list of ranks"),
        ({"rank": 1}, "no selector 'rank'"),
    ],
)
def test_a_wrong_selector(selectors, says):
    with pytest.raises((TypeError, ValueError), match=says):
        faults.stall(**selectors)


def test_a_fault_is_written_as_its_call():
    fault = faults.delay(0.5, ranks=[1], unit="", numel=range(3), when_env={"A": None})
    assert eval(repr(fault)) == fault
