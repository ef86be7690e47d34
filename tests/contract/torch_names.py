"""Finds the names of torch's that the package's source uses, without running that source.

So one missing name hides no other, as it would behind a failed import, and no list has to be kept.
"""

import ast
import sys
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType


class Source:
    """One file of the package."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tree = ast.parse(path.read_text())
        self.nodes = list(ast.walk(self.tree))
        self._imports: list[tuple[int, str]] = []
        self._aliases: dict[str, str] = {}  # What a name in this file means, as "torch.a.b".
        self._siblings: dict[str, Path] = {}  # The package's own modules that it imports.
        for node in self.nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._note_import(node)
        for node in self.tree.body:
            match node:
                case ast.Assign([ast.Name(name)], value) if meaning := self._meaning_of(value):
                    self._aliases[name] = meaning

    def dotted_names(self) -> Iterator[tuple[int, str]]:
        """Yield each line with a name that can be followed from `torch`, and that name."""
        yield from self._imports
        for node in self.nodes:
            is_read = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)
            if is_read and (meaning := self._meaning_of(node)):
                yield node.lineno, meaning
            # A hook is placed by an owner and a name, as in `c10d, "_check_p2p_op_list"`.
            match _listed_in(node):
                case [owner, ast.Constant(str(name)), *_] if meaning := self._meaning_of(owner):
                    yield node.lineno, f"{meaning}.{name}"

    def private_attributes(self) -> Iterator[tuple[int, str]]:
        """Yield each private attribute that is read from an object of unknown type."""
        for node in self.nodes:
            match node:
                case ast.Attribute(ast.Name("self" | "sys"), _):
                    pass
                case ast.Attribute(_, name, ast.Load()) if name[0] == "_" and name[:2] != "__":
                    yield node.lineno, name

    def _note_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                imported = alias.name
                name = alias.asname or imported.partition(".")[0]
                meaning = imported if alias.asname else name
            else:
                name = alias.asname or alias.name
                imported = meaning = f"{node.module}.{alias.name}"
                if node.level:
                    package = self.path.parents[node.level - 1]
                    folder = package.joinpath(*(node.module or "").split("."))
                    self._siblings[name] = folder / f"{alias.name}.py"
                    continue
            if imported.partition(".")[0] == "torch":
                self._imports.append((node.lineno, imported))
                self._aliases[name] = meaning

    def _meaning_of(self, node: ast.expr) -> str | None:
        match node:
            case ast.Name(name):
                return self._aliases.get(name)
            case ast.Attribute(ast.Name(module), name) if module in self._siblings:
                path = self._siblings[module]
                return source_at(path)._aliases.get(name) if path.exists() else None
            case ast.Attribute(owner, name) if meaning := self._meaning_of(owner):
                return f"{meaning}.{name}"
        return None


@cache
def source_at(path: Path) -> Source:
    return Source(path)


def exists(dotted: str) -> bool:
    """Return whether the installed torch has this name. An attribute of None counts as there."""
    found = import_module("torch")
    path = "torch"
    for name in dotted.split(".")[1:]:
        # A package may hide a submodule behind a function of the same name.
        parent, path = sys.modules.get(path), f"{path}.{name}"
        if parent and hasattr(parent, name):
            found = parent
        if found is None:  # Such as `dist.group.WORLD`, before there is a group.
            return True
        try:
            if isinstance(found, ModuleType) and not hasattr(found, name):
                found = import_module(f"{found.__name__}.{name}")
            else:
                found = getattr(found, name)
        except (ImportError, AttributeError):
            return False
    return True


def _listed_in(node: ast.AST) -> list[ast.expr]:
    """Return the items of a tuple, or the arguments of a call that places a hook."""
    match node:
        case ast.Tuple(items):
            return items
        case ast.Call(ast.Name("_hook") | ast.Attribute(_, "around"), arguments):
            return arguments
    return []
