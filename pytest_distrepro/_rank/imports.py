"""Does a script's imports in a template, so that many runs of the script pay for them once.

    import os                                      # Run, in order, as far as statements only
    os.environ["TOKENIZERS_PARALLELISM"] = "0"     # import, or set what imports depend on.
    from transformers import Trainer
    from settings import ARGS                      # Reads sys.argv, so it is left to the ranks,
    import data                                    # with all that follows it.

    def main():
        from peft import LoraConfig                # Large libraries are imported wherever they are.

Each rank still runs the whole script, and so does whatever was left out or failed here.
"""

from __future__ import annotations

import ast
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

from .._model.frames import is_library
from .._model.spec import RANK_VARIABLES

# Slow to import, and harmless to have imported. Others may patch torch, or start threads.
_LARGE_LIBRARIES = ("torch", "transformers", "peft", "accelerate", "trl", "datasets", "diffusers")
_SETS_UP = re.compile(
    r"environ\[[^\n]*?\] [+]?= |(environ\.(update|setdefault|pop)|putenv)\("
    r"|sys\.path(\.(insert|append|extend)\(|(\[[^\n]*?\])? [+]?= )"
)
_IMPORTS = (ast.Import, ast.ImportFrom)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class _NeedsRank(BaseException):
    """The user's module asked for something that differs between ranks, or between runs."""


class _Watch:
    def __init__(self) -> None:
        self.active, self.tripped = True, False

    def trip_if_user_asks(self) -> None:
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        if self.active and not is_library(frame.f_code.co_filename):
            self.tripped = True
            raise _NeedsRank


class _Arguments(list[str]):
    """`sys.argv`. A rank fills this same list, since a module may have kept it."""

    watch: _Watch

    def __getitem__(self, index: Any) -> Any:
        if index != 0:
            self.watch.trip_if_user_asks()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        self.watch.trip_if_user_asks()
        return super().__iter__()

    def __len__(self) -> int:
        self.watch.trip_if_user_asks()
        return super().__len__()

    def __contains__(self, word: object) -> bool:
        self.watch.trip_if_user_asks()
        return super().__contains__(word)


@dataclass(frozen=True)
class Imports:
    """A preload. `folder` is the one that Python puts first on the path."""

    folder: Path
    script: Path | str  # A file, or the name of a module.

    def __call__(self) -> None:
        watch, get = _Watch(), type(os.environ).__getitem__

        def get_unless_own(environment: Any, name: str) -> Any:
            if name in RANK_VARIABLES or name.startswith(("MASTER_", "TORCHELASTIC_")):
                watch.trip_if_user_asks()
            return get(environment, name)

        sys.argv = _Arguments([str(self.script)])
        sys.argv.watch = watch
        sys.path.insert(0, str(self.folder))
        watching = patch.object(type(os.environ), "__getitem__", get_unless_own)
        with watching, suppress(Exception, _NeedsRank):  # The ranks report a script that is broken.
            self._load(watch)
        watch.active = False

    def _load(self, watch: _Watch) -> None:
        file, package = self._located()
        names = {"__name__": "__imports__", "__file__": str(file), "__package__": package}
        left = ast.parse(file.read_bytes()).body
        for statement in _prelude(left):
            if not _ran(statement, file, names, watch):
                break
            left.remove(statement)
        trees = [*left, *_unloaded_modules(left, self.folder)]
        if any(_SETS_UP.search(ast.unparse(tree)) for tree in trees):
            return  # A library may read what has yet to be set.
        for statement in _imports_in(trees):
            if all(name.partition(".")[0] in _LARGE_LIBRARIES for name in _modules_of(statement)):
                _ran(statement, file, names, watch)

    def _located(self) -> tuple[Path, str]:
        if isinstance(self.script, Path):
            return self.script, ""
        spec = find_spec(self.script)
        if spec and spec.submodule_search_locations is not None:
            spec = find_spec(f"{self.script}.__main__")
        if not spec or not spec.origin:
            raise ModuleNotFoundError(self.script)
        return Path(spec.origin), spec.parent or ""


def _prelude(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Up to the first statement that may do anything else."""
    simple = (
        each for each in statements if isinstance(each, ast.Assign | ast.AugAssign | ast.Expr)
    )
    set_ups = [each for each in simple if _SETS_UP.search(ast.unparse(each))]
    needed = {node.id for each in set_ups for node in ast.walk(each) if isinstance(node, ast.Name)}
    chosen = []
    for statement in statements:
        nodes = list(ast.walk(statement))
        stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        calls = any(isinstance(node, ast.Call) for node in nodes)
        if isinstance(statement, _DEFINITIONS):
            continue
        if (
            statement in set_ups
            or not calls
            or (isinstance(statement, ast.Assign) and stored & needed)
        ):
            chosen.append(statement)
        else:
            break
    while chosen and not _imports_in(chosen[-1:]):
        chosen.pop()
    return chosen


def _ran(statement: ast.stmt, file: Path, names: dict[str, Any], watch: _Watch) -> bool:
    """If it did not, the user's modules that it began with are forgotten."""
    before, watch.tripped = set(sys.modules), False
    with suppress(Exception, SystemExit, _NeedsRank):
        exec(compile(ast.Module([statement], []), file, "exec", dont_inherit=True), names)
        if not watch.tripped:  # A bare `except` may have hidden that.
            return True
    for name in sys.modules.keys() - before:
        module_file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if module_file and not is_library(module_file):
            del sys.modules[name]
    return False


def _imports_in(trees: list[Any]) -> list[ast.Import | ast.ImportFrom]:
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, _IMPORTS)]


def _modules_of(statement: ast.Import | ast.ImportFrom) -> list[str]:
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    module = "." * statement.level + (statement.module or "")
    return [module, *(f"{module}.{alias.name}" for alias in statement.names)]


def _unloaded_modules(statements: list[ast.stmt], folder: Path) -> list[ast.Module]:
    """The user's modules that these import, directly or not, and that the template lacks."""
    found: dict[Path, ast.Module] = {}
    pending = _imports_in(statements)
    while pending:
        for name in set(_modules_of(pending.pop())) - sys.modules.keys():
            stem = folder.joinpath(*name.split("."))
            for file in (Path(f"{stem}.py"), stem / "__init__.py"):
                if file not in found and file.is_file():
                    found[file] = ast.parse(file.read_bytes())
                    pending += _imports_in([found[file]])
    return list(found.values())
