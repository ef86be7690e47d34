"""Questions about the source code around a line."""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Iterator
from functools import cache
from itertools import chain
from typing import NamedTuple

from ..._model.records import Frame

_OUTPUT_CALLS = (
    *("print", "debug", "info", "warning", "error"),
    *("set_description", "set_postfix", "add_scalar"),
)
ASKS_FOR_RANK = re.compile(r"rank|main_process|is_main|master|process_zero|global_zero")
_COMMUNICATES = re.compile(r"barrier|broadcast|gather|reduce|scatter|for_everyone|process_first")
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
_REPEATING = (ast.For, ast.While, ast.With)  # Python comes back to their first line from the end.


class Handler(NamedTuple):
    """An `except` clause, or a `with suppress(...)`."""

    catches: frozenset[str]  # The last part of each class's name.
    only_raises: bool  # It does nothing but raise again.
    ends_in_raise: bool


class StatementHead(NamedTuple):
    """A statement without the blocks below it, so of an `if` only the condition."""

    line: int
    last_line: int  # Of its whole body, if Python comes back to it from there. Otherwise 0.
    uses: frozenset[str]  # The variables and attributes that it reads.
    assigns: frozenset[str]
    only_prints: bool


@cache
def _tree(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # It is no Python, or has been edited since.
        return ast.Module([], [])


def _nodes_around(file: str, line: int) -> Iterator[tuple[ast.AST, str]]:
    """Yield the statements that hold a line, beginning with the module.

    Each comes with the name of its own block that holds the line, such as "body" or "orelse". That
    name is empty for the innermost.
    """
    node: ast.AST | None = _tree(file)
    while node is not None:
        inner, holder = None, ""
        for block in _BLOCKS:
            for child in getattr(node, block, ()):
                first = last = child
                if isinstance(child, ast.match_case):  # It has no line numbers of its own.
                    first, last = child.pattern, child.body[-1]
                if first.lineno <= line <= (last.end_lineno or 0):
                    inner, holder = child, block
        yield node, holder
        node = inner


@cache
def statement_at(file: str, line: int) -> StatementHead:
    """Describe the statement that a line belongs to. `if a: b` on one line counts as one."""
    nodes = [node for node, _ in _nodes_around(file, line)]
    start = getattr(nodes[-1], "lineno", line)
    own = [node for node in nodes if getattr(node, "lineno", None) == start]
    uses, assigns = set(), set()
    for part in chain.from_iterable(map(_head, own)):
        name = part.id if isinstance(part, ast.Name) else getattr(part, "attr", None)
        if name and isinstance(part.ctx, ast.Store):  # type: ignore[attr-defined]
            assigns.add(name)
        elif name:
            uses.add(name)
    repeating = [node.end_lineno or 0 for node in own if isinstance(node, _REPEATING)]
    only_prints = len(own) == 1 and _is_output(own[0])
    return StatementHead(
        start, max(repeating, default=0), frozenset(uses), frozenset(assigns), only_prints
    )


def _head(node: ast.AST) -> Iterator[ast.AST]:
    """Yield every node of a statement that is not in one of its blocks."""
    for field, value in ast.iter_fields(node):
        if field in _BLOCKS:
            continue
        children = value if isinstance(value, list) else [value]
        for child in children:
            if isinstance(child, ast.AST):
                yield from ast.walk(child)


def _is_output(node: ast.AST) -> bool:
    if not isinstance(node, ast.Expr) or not isinstance(node.value, ast.Call):
        return False
    has_branch = any(isinstance(part, ast.IfExp | ast.BoolOp) for part in ast.walk(node))
    return _last_name(node.value.func) in _OUTPUT_CALLS and not has_branch


def _last_name(node: ast.expr) -> str:
    return ast.unparse(node).rpartition(".")[2]


def _function_at(frame: Frame) -> ast.AST:
    """Return the innermost function around a frame's line, or else its module."""
    function: ast.AST = _tree(frame.file)
    for node, _ in _nodes_around(frame.file, frame.line):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            function = node
    return function


@cache
def communicates(frame: Frame) -> bool:
    """Return whether a frame's function calls anything that is named like a collective."""
    calls = (node for node in ast.walk(_function_at(frame)) if isinstance(node, ast.Call))
    return any(_COMMUNICATES.search(_last_name(call.func)) for call in calls)


@cache
def branches_on_rank(frame: Frame) -> bool:
    """Return whether any condition in a frame's function asks which rank it is on."""
    for node in ast.walk(_function_at(frame)):
        is_branch = isinstance(node, ast.If | ast.IfExp | ast.While)
        if is_branch and ASKS_FOR_RANK.search(ast.unparse(node.test)):  # type: ignore[attr-defined]
            return True
    return False


@cache
def handlers_at(frame: Frame) -> list[Handler]:
    """Return the handlers of a frame's function that cover its line, in the order of trying."""
    handlers: list[Handler] = []
    for node, block in _nodes_around(frame.file, frame.line):
        if block != "body":
            continue
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            handlers.clear()
        elif isinstance(node, ast.Try):
            handlers[:0] = map(_handler, node.handlers)
        elif isinstance(node, ast.With):
            for item in node.items:
                call = item.context_expr
                if isinstance(call, ast.Call) and _last_name(call.func) == "suppress":
                    handlers.insert(0, Handler(frozenset(map(_last_name, call.args)), False, False))
    return handlers


def _handler(clause: ast.ExceptHandler) -> Handler:
    if clause.type is None:
        catches = ["BaseException"]
    else:
        catches = list(map(_last_name, getattr(clause.type, "elts", [clause.type])))
    ends_in_raise = isinstance(clause.body[-1], ast.Raise)
    return Handler(frozenset(catches), ends_in_raise and len(clause.body) == 1, ends_in_raise)
