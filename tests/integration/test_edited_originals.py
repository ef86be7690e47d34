"""A committed reproducer, after its test has been edited. No ranks run."""

import pytest
from sessions import run_pytest

TESTS = """\
import pytest
from hypothesis import given, strategies as st

@pytest.fixture(params=[1, 2])
def new(request): return request.param
@pytest.fixture
def used(request): request.node.used = True
@pytest.fixture
def old(): return 0

@pytest.mark.usefixtures("used")
def test_fixtures(new, request): assert (request.node.used, new) == (True, request.node.callspec.params["new"])
def test_plain(tmp_path): assert tmp_path.is_dir()
@pytest.mark.parametrize("size", [1])
def test_sized(size): pass
@given(n=st.just(1), m=st.just(2))
def test_drawn(n, m): pass
"""  # noqa: E501
REPRODUCER = """\
import pytest
from pytest_distrepro import Original
ORIGINAL = Original(globals(), "edited.py::{test}", roots=["."])
{mark}
@pytest.mark.usefixtures(*ORIGINAL.fixtures)
def test_{name}({takes}):
    ORIGINAL.run({pins})
"""
GONE = '@pytest.mark.parametrize("gone", [3], indirect=True)'
EDITS = {  # The test, a mark, the reproducer's arguments, and what it passes on.
    "new_and_deleted": ("test_fixtures", GONE, "", ""),
    "no_longer_taken": ("test_plain", "", "old", "old=old"),
    "renamed": ("test_before", "", "", ""),
    "renamed_class": ("TestBefore::test_plain", "", "", ""),
    "new_parameter": ("test_sized", "", "", ""),
    "lost_parameter": ("test_plain", '@pytest.mark.parametrize("size", [1])', "", ""),
    "new_draw": ("test_drawn", "", "", "n=1"),
    "lost_draw": ("test_drawn", "", "", "n=1, m=2, k=3"),
}


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edited")
    (folder / "edited.py").write_text(TESTS)
    for name, (test, mark, takes, pins) in EDITS.items():
        text = REPRODUCER.format(name=name, test=test, mark=mark, takes=takes, pins=pins)
        (folder / f"test_{name}.py").write_text(text)
    options = "--continue-on-collection-errors", "-p", "pytest_distrepro.plugin"
    return run_pytest(folder, *options, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


def test_new_and_removed_fixtures_need_no_edit(edited):
    passed = {name for name, result in edited.results.items() if result.outcome == "passed"}
    expected = {"test_new_and_deleted[1]", "test_new_and_deleted[2]", "test_no_longer_taken"}
    assert passed == expected, edited.output


@pytest.mark.parametrize(
    ("name", "problem", "line"),
    [
        ("renamed", "has no test_before", 3),
        ("renamed_class", "has no TestBefore", 3),
        ("new_parameter", "now takes 'size', which is no fixture", 6),
        ("lost_parameter", "no longer takes 'size'", 4),
        ("new_draw", "now draws 'm'", 7),
        ("lost_draw", "no longer takes 'k'", 7),
    ],
)
def test_other_edits_name_the_line_to_change(edited, name, problem, line):
    (message,) = edited[f"test_{name}"].text.splitlines()
    assert f"{problem}. Edit line {line} of {edited.folder / f'test_{name}.py'}: " in message
