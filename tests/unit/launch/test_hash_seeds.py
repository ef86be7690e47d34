"""Which hash seeds the templates get."""

from pytest_distrepro._launch.forkserver.client import hash_seeds
from pytest_distrepro._model.spec import TRIAL_VARIABLE


def test_each_trial_has_its_own_and_gets_them_again():
    first, again, other = (hash_seeds({TRIAL_VARIABLE: trial}) for trial in "778")
    assert first == again
    assert len({*first, *other, *hash_seeds({})}) == 6


def test_the_users_own_is_kept():
    assert hash_seeds({"PYTHONHASHSEED": "0", TRIAL_VARIABLE: "7"}) == ["0", "0"]
