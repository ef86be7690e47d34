"""A committed reproducer finds its test after it has been moved."""

import sys

import pytest

from pytest_distrepro import Original


@pytest.fixture
def checkout_tested(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    for name in ("first", "second", "first/nested"):
        (tmp_path / name / "checks").mkdir(parents=True)
        (tmp_path / name / ".git").touch()
        (tmp_path / name / "checks/moved.py").write_text(f"NAME = {name!r}\ndef test(): pass")

    def tested(folder, cwd=".", relative="../.."):
        file = tmp_path / folder / "test_reproducer.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        monkeypatch.chdir(tmp_path / cwd)
        roots = [relative, str(tmp_path / "first")]
        return Original({"__file__": file}, "checks/moved.py::test", roots=roots).module.NAME

    yield tested
    sys.modules.pop("moved", None)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("folder", "cwd", "expected"),
    [
        ("second/checks/regressions", "first", "second"),
        ("second/checks", ".", "second"),
        ("second/a/b/c", "first", "second"),
        ("first/nested/checks", ".", "first/nested"),
        ("clean/a/b", "second/checks", "second"),
    ],
)
def test_a_moved_reproducer_tests_the_checkout_at_hand(checkout_tested, folder, cwd, expected):
    assert checkout_tested(folder, cwd) == expected


@pytest.mark.parametrize("place", [("clean/a/b",), ("emitted", "second", "../first")])
def test_a_checkout_elsewhere_is_announced(checkout_tested, place):
    with pytest.warns(pytest.PytestWarning, match="tests the code in .*first, which is neither"):
        assert checkout_tested(*place) == "first"
