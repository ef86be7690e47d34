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
    """Raised into a user's module that reads something which differs between ranks or runs."""


class _ReadGuard:
    """Stops the import of a user's module at the point where it reads its rank or its arguments."""

    def __init__(self) -> None:
        self.active = True
        self.has_stopped = False

    def stop_if_user_reads(self) -> None:
        """Raise `_NeedsRank` if the module that is being imported is the user's."""
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        if self.active and not is_library(frame.f_code.co_filename):
            self.has_stopped = True
            raise _NeedsRank


class _GuardedArgv(list[str]):
    """A `sys.argv` that tells its guard when it is read.

    A rank later fills this same list with its real arguments, since a module may have kept it.
    """

    guard: _ReadGuard

    def __getitem__(self, index: Any) -> Any:
        if index != 0:
            self.guard.stop_if_user_reads()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        self.guard.stop_if_user_reads()
        return super().__iter__()

    def __len__(self) -> int:
        self.guard.stop_if_user_reads()
        return super().__len__()

    def __contains__(self, word: object) -> bool:
        self.guard.stop_if_user_reads()
        return super().__contains__(word)


@dataclass(frozen=True)
class Imports:
    """A preload that does a script's imports. `folder` is the one that goes first on the path."""

    folder: Path
    script: Path | str  # A file, or the name of a module.

    def __call__(self) -> None:
        guard = _ReadGuard()
        get = type(os.environ).__getitem__

        def get_unless_own(environment: Any, name: str) -> Any:
            if name in RANK_VARIABLES or name.startswith(("MASTER_", "TORCHELASTIC_")):
                guard.stop_if_user_reads()
            return get(environment, name)

        sys.argv = _GuardedArgv([str(self.script)])
        sys.argv.guard = guard
        sys.path.insert(0, str(self.folder))
        guarding = patch.object(type(os.environ), "__getitem__", get_unless_own)
        with guarding, suppress(Exception, _NeedsRank):  # The ranks report a script that is broken.
            self._load(guard)
        guard.active = False

    def _load(self, guard: _ReadGuard) -> None:
        """Run the script's opening statements, and import the large libraries that it names."""
        file, package = self._located()
        names = {"__name__": "__imports__", "__file__": str(file), "__package__": package}
        left = ast.parse(file.read_bytes()).body
        for statement in _prelude(left):
            if not _ran(statement, file, names, guard):
                break
            left.remove(statement)
        trees = [*left, *_unloaded_modules(left, self.folder)]
        if any(_SETS_UP.search(ast.unparse(tree)) for tree in trees):
            return  # A library may read what has yet to be set.
        for statement in _imports_in(trees):
            if all(name.partition(".")[0] in _LARGE_LIBRARIES for name in _modules_of(statement)):
                _ran(statement, file, names, guard)

    def _located(self) -> tuple[Path, str]:
        """Return the script's file, and the name of its package."""
        if isinstance(self.script, Path):
            return self.script, ""
        spec = find_spec(self.script)
        if spec and spec.submodule_search_locations is not None:
            spec = find_spec(f"{self.script}.__main__")
        if not spec or not spec.origin:
            raise ModuleNotFoundError(self.script)
        return Path(spec.origin), spec.parent or ""


def _prelude(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Return the opening statements that only import, or set up what imports depend on.

    They end before the first statement that may do anything else. Definitions are passed over.
    """
    set_ups = list(filter(_is_set_up, statements))
    needed: set[str] = set()
    for statement in set_ups:
        needed |= _names_in(statement, ast.expr_context)

    chosen = []
    for statement in statements:
        if isinstance(statement, _DEFINITIONS):
            continue
        has_call = any(isinstance(node, ast.Call) for node in ast.walk(statement))
        is_needed = isinstance(statement, ast.Assign) and _names_in(statement, ast.Store) & needed
        if has_call and not is_needed and statement not in set_ups:
            break
        chosen.append(statement)
    while chosen and not _imports_in(chosen[-1:]):
        chosen.pop()
    return chosen


def _is_set_up(statement: ast.stmt) -> bool:
    """Return whether a simple statement changes the environment or `sys.path`."""
    is_simple = isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr)
    return is_simple and bool(_SETS_UP.search(ast.unparse(statement)))


def _names_in(statement: ast.stmt, context: type[ast.expr_context]) -> set[str]:
    """Return the variables that a statement uses in this way."""
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.Name) and isinstance(node.ctx, context):
            names.add(node.id)
    return names


def _ran(statement: ast.stmt, file: Path, names: dict[str, Any], guard: _ReadGuard) -> bool:
    """Run one statement, and return whether it got to its end.

    If it did not, the user's modules that it imported on the way are forgotten.
    """
    before = set(sys.modules)
    guard.has_stopped = False
    with suppress(Exception, SystemExit, _NeedsRank):
        exec(compile(ast.Module([statement], []), file, "exec", dont_inherit=True), names)
        if not guard.has_stopped:  # A bare `except` may have hidden that.
            return True
    for name in sys.modules.keys() - before:
        module_file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if module_file and not is_library(module_file):
            del sys.modules[name]
    return False


def _imports_in(trees: list[Any]) -> list[ast.Import | ast.ImportFrom]:
    """Return the import statements at any depth, including those inside functions."""
    imports: list[ast.Import | ast.ImportFrom] = []
    for tree in trees:
        for node in ast.walk(tree):
            if isinstance(node, _IMPORTS):
                imports.append(node)
    return imports


def _modules_of(statement: ast.Import | ast.ImportFrom) -> list[str]:
    """Return every name that the statement may import as a module."""
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    module = "." * statement.level + (statement.module or "")
    return [module, *(f"{module}.{alias.name}" for alias in statement.names)]


def _unloaded_modules(statements: list[ast.stmt], folder: Path) -> list[ast.Module]:
    """Parse the user's modules that the statements lead to, and that are not yet imported."""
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
