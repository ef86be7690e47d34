"""The architecture page names code that exists."""

import ast
import re

import pytest
from folders import ROOT

PACKAGE = ROOT / "pytest_distrepro"
PAGE = " ".join((ROOT / "docs" / "architecture.md").read_text().split())


def test_every_path_exists():
    paths = re.findall(r"`(_\w+/[\w./]*)`", PAGE)
    assert paths
    assert [path for path in paths if not (PACKAGE / path).exists()] == []


@pytest.mark.parametrize(("name", "file"), re.findall(r"`([\w.]+)` in `([\w/]+\.py)`", PAGE))
def test_a_name_is_defined_where_the_page_says(name, file):
    node = ast.parse((PACKAGE / file).read_text())
    for part in name.split("."):
        defined = {}
        for child in node.body:
            target = getattr(child, "target", None)
            defined[getattr(child, "name", None) or getattr(target, "id", None)] = child
        assert part in defined
        node = defined[part]
