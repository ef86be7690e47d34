"""A table shows a library's frames only where the user's own cannot tell its rows apart."""

from pytest_distrepro._model.records import Frame
from pytest_distrepro._model.verdicts import Row, Table

FIT = Frame("train.py", 21, "main", "trainer.fit()")


def library(line, function, code=""):
    return Frame("/venv/site-packages/trainer/loop.py", line, function, code)


RUN, REDUCE = library(1, "fit"), library(90, "reduce")
LOGGING = (FIT, RUN, library(5, "run", "self.log()"), library(30, "log"), REDUCE)
LOADING = (FIT, RUN, library(6, "run", "self.load()"), library(40, "load"), REDUCE)


def lines(*stacks):
    return Table("", tuple(Row(rank, "barrier", at) for rank, at in enumerate(stacks))).lines()


def test_ranks_on_one_line_are_told_apart_within_the_library():
    assert lines(LOADING, LOGGING, LOADING) == [
        "ranks 0-2  barrier  train.py:21  trainer.fit()",
        "inside that line, they part at",
        "rank 1      trainer/loop.py:5  self.log()",
        "            > log > reduce",
        "ranks 0, 2  trainer/loop.py:6  self.load()",
        "            > load > reduce",
    ]


def test_a_stack_that_ends_where_the_other_goes_on():
    assert lines((FIT, RUN), LOGGING)[2:4] == [
        "rank 0  trainer/loop.py:1",
        "rank 1  trainer/loop.py:5  self.log()",
    ]


def test_nothing_is_added_where_the_users_lines_differ_or_all_agree():
    saving = (Frame("train.py", 22, "main", "trainer.save()"), REDUCE)
    assert len(lines(LOADING, saving)) == 2
    assert len(lines(LOADING, LOADING)) == 1
