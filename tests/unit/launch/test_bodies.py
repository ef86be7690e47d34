"""What is sent to ranks arrives as it was."""

import pickle

from pytest_distrepro._rank.bodies import pickled


def test_a_local_function_keeps_the_file_that_reports_show():
    def outer():
        return lambda: size

    size = 3
    inner = pickle.loads(pickled(outer, "the function"))()
    assert (inner(), inner.__code__.co_filename) == (3, __file__)
