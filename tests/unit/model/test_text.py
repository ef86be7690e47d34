"""How lists of ranks are written."""

import pytest

from pytest_distrepro._model.text import ranks_text


@pytest.mark.parametrize(
    ("ranks", "text"),
    [
        ([3], "rank 3"),
        ([5, 0, 1, 2], "ranks 0-2, 5"),
        (range(0, 32, 2), "ranks 0, 2, ..., 30"),
    ],
)
def test_ranks_fold(ranks, text):
    assert ranks_text(ranks) == text
