"""Values, docstrings and files, as reproducers write them."""

import ast
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import pathlib
import sys

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pytest_distrepro import faults
from pytest_distrepro._model.spec import WorldSpec
from pytest_distrepro._reproduce.confirm import Symptom, judged
from pytest_distrepro._reproduce.files import description, docstring, write_source
from pytest_distrepro._reproduce.source import SourceWriter, UnwritableError
from pytest_distrepro.lora import LoraCase

THIS = sys.modules[__name__]
DOUBLE = lambda x: 2 * x  # noqa: E731
Point = collections.namedtuple("Point", "x y")


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Options:
    size: object = 1
    parts: tuple = ()


class Plain:
    def __init__(self, size):
        self.size = size

    def __eq__(self, other):
        return self.size == other.size


PLAIN_DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: (
        st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(max_size=5), inner)
    ),
    max_leaves=10,
)
VALUES = [
    *(set(), {1, "a"}, frozenset({(1,)}), range(1, 9, 2), slice(1, None), 1 + 2j, bytearray(b"'")),
    *(1e100, "'\"'\n", [("x" * 60,), ("y" * 90,)], collections.OrderedDict(a=1), len, int),
    *(Colour.RED, Point(1, [2]), Options(True, (1,)), Options(), Plain(3), DOUBLE),
    *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), pathlib.PurePosixPath("/a b/c")),
    *(datetime.timedelta(3), datetime.date(2020, 1, 2), numpy.float32(0.1)),
    *(torch.bfloat16, torch.device("cpu"), torch.Size([2, 3]), torch.nn.Linear, torch.relu),
    faults.stall(op="reduce_scatter", numel=range(3, 9), when_env={"A": None}),
    faults.delay(0, ranks=0),
    LoraCase(r=3, targets=(), frozen=["norm, output"], routing="expert"),
]


def assignment(value):
    source = SourceWriter(THIS, "home")
    code = f"value = {source.value(value)}"
    return *source.imports, code


def written_and_read(value):
    names = {"home": THIS}
    exec("\n".join(assignment(value)), names)
    return names["value"]


@given(PLAIN_DATA)
def test_plain_data_comes_back(value):
    assert repr(written_and_read(value)) == repr(value)


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_objects_come_back(value):
    again = written_and_read(value)
    assert (again, type(again)) == (value, type(value))


def test_a_field_that_only_equals_its_default_is_kept():
    assert written_and_read(Options(True)).size is True


@pytest.mark.parametrize(
    "value",
    [
        torch.tensor([[0.1, 2]], dtype=torch.bfloat16),
        torch.zeros(0, 3),
        torch.tensor(3.0, requires_grad=True),
        numpy.arange(4, dtype="int8").reshape(2, 2),
        numpy.zeros((0, 3)),
        functools.partial(max, 1, key=abs),
    ],
    ids=lambda value: type(value).__name__,
)
def test_arrays_and_partials_come_back(value):
    assert repr(written_and_read(value)) == repr(value)


def endless():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("value", "why"),
    [
        (lambda: 0, "<lambda> cannot be imported"),
        ([torch.nn.Linear(1, 1)], "an instance of Linear"),
        (object(), "an instance of object"),
        (endless(), "levels"),
        (list(range(30_000)), "over 20000 parts"),
        (torch.zeros(30_000), "over 20000 parts"),
    ],
    ids=["lambda", "module", "object", "loop", "long", "tensor"],
)
def test_a_value_without_source_is_refused(value, why):
    with pytest.raises(UnwritableError, match=f"x cannot be written as source: .*{why}"):
        SourceWriter().named_value("x", value)


@given(st.text(st.sampled_from('"\\\n\r\0 \ta\ud800')))
def test_text_stays_inside_its_docstring(text):
    (statement,) = ast.parse(docstring(f"a{text}\n\n{text}")).body
    assert statement.value.value.count('"') == 2 * text.count('"')


def test_versions_are_those_that_the_ranks_loaded():
    loaded = {"torch": "9.1", "nccl": "2.29.7", "env NCCL_NET": "Socket", "env LD_PRELOAD": "a"}
    text = description("Title.", WorldSpec(2), None, loaded)
    assert "torch 9.1, NCCL 2.29.7, " in text
    assert text.endswith("The ranks had NCCL_NET=Socket.")


def test_only_an_unchanged_file_on_the_same_subject_is_replaced(tmp_path):
    first = write_source(tmp_path, "test_../a", "x = 1\n", "bug")
    assert first == tmp_path / "test_a.py"
    assert write_source(tmp_path, "test_a", "x = 2\n", "bug") == first
    assert first.read_text().startswith("x = 2\n")
    assert write_source(tmp_path, "test_a", "x = 3\n", "other bug").name == "test_a_2.py"

    for edit in (lambda text: text.replace("2", "4", 1), lambda text: text + "y = 1\n", str.lower):
        path = write_source(tmp_path, "test_a", "X = 2\n", "bug")
        path.write_text(edited := edit(path.read_text()))
        assert write_source(tmp_path, "test_a", "X = 2\n", "bug") != path
        assert path.read_text() == edited


@pytest.mark.parametrize(
    ("found", "confirmed"),
    [
        (Symptom("rank_error", "ValueError: other words", "ValueError"), True),
        (Symptom("rank_error", "ImportError: no such module", "ImportError"), False),
        (Symptom("missing_rank", "rank 0 waits"), False),
        (None, False),
    ],
)
def test_confirmed_means_failing_in_the_same_way(tmp_path, found, confirmed):
    expected = Symptom("rank_error", "ValueError: bad (on rank 0)", "ValueError")
    assert judged(tmp_path, expected, found).confirmed is confirmed
