"""Every name of torch's that the package uses is in the installed torch.

Each failure lists all that is missing, with the line that uses it. A name that only some releases
have is read with `getattr` and a default, which these tests pass over.
"""

import ast
import re
from pathlib import Path

import pytest
import torch
import torch_names
from folders import ROOT
from torch_names import source_at

PACKAGE = ROOT / "pytest_distrepro"
TORCH = Path(torch.__file__).parent

# Settings that we give to, or read for, releases that need not include the installed one.
OF_SOME_RELEASES = {"TORCH_DISABLE_NATIVE_JIT", "TORCH_DIST_USE_NCCL2"}


def fail_for_missing(uses, is_missing):
    """`uses` has, for each source, the lines and the names that it uses."""
    missing = set()
    for source, names in uses.items():
        file = source.path.relative_to(PACKAGE)
        missing |= {f"{file}:{line}: {name}" for line, name in names if is_missing(name)}
    if missing:
        heading = f"torch {torch.__version__} lacks:"
        pytest.fail("\n".join([heading, *sorted(missing)]), pytrace=False)


def fail_unless_mentioned(uses):
    """Fail for the names that occur nowhere in torch's Python or in its libraries."""
    left = {name for names in uses.values() for _, name in names}
    files = [*TORCH.rglob("*.py"), *TORCH.glob("lib/libc10*"), *TORCH.glob("lib/libtorch_*")]
    for file in sorted(files, key=lambda path: path.stat().st_size):  # Most are in a small one.
        if left:
            text = file.read_bytes()
            left = {name for name in left if not re.search(name.encode() + rb"\b", text)}
    fail_for_missing(uses, left.__contains__)


@pytest.fixture(scope="module")
def sources():
    paths = sorted(PACKAGE.rglob("*.py"))
    return [source_at(path) for path in paths if "torch" in path.read_text().lower()]


def test_imports_attributes_and_hooked_functions(sources):
    uses = {source: source.dotted_names() for source in sources}
    fail_for_missing(uses, lambda name: not torch_names.exists(name))


def test_private_attributes_of_torchs_objects(sources):
    private = [source for source in sources if "_torch_private" in source.path.parts]
    fail_unless_mentioned({source: list(source.private_attributes()) for source in private})


@pytest.mark.skipif(not torch.version.cuda, reason="most of them are NCCL's")
def test_environment_variables(sources):
    fail_unless_mentioned({source: list(variables_in(source)) for source in sources})


def variables_in(source):
    for node in source.nodes:
        match node:
            case ast.Constant(str(text)) if re.fullmatch(r"(PY)?TORCH_\w*[A-Z0-9]", text):
                if text not in OF_SOME_RELEASES:
                    yield node.lineno, text


def test_the_search_finds_each_kind_of_missing_name(tmp_path):
    (tmp_path / "private.py").write_text("import torch.nn as nn\nLAYER = nn.Linear\n")
    (tmp_path / "user.py").write_text(
        "import torch.no_module\n"
        "from torch.distributed import no_import, Work\n"
        "from . import private\n"
        "Work.wait, Work.no_attribute, getattr(Work, 'optional', None)\n"
        "PLACES = (Work, 'wait'), (Work, 'no_place')\n"
        "_hook(private.LAYER, 'no_method', 'ours')\n"
    )
    used = {name for _, name in source_at(tmp_path / "user.py").dotted_names()}
    assert {name for name in used if not torch_names.exists(name)} == {
        "torch.no_module",
        "torch.distributed.no_import",
        "torch.distributed.Work.no_attribute",
        "torch.distributed.Work.no_place",
        "torch.nn.Linear.no_method",
    }
