"""Fills the templates, and saves the result without losing a user's file."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from textwrap import dedent
from typing import Any

from .._model.errors import InputError
from .._model.text import ranks_text
from .._model.verdicts import Verdict

_LONGEST_TEXT = 8000


def render(template: str, **values: Any) -> str:
    """Fill in one of the templates. Values are escaped in the HTML ones."""
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(ranks=ranks_text, clipped=_clipped, evidence=_evidence)
    # A file's name may hold bytes that are no text.
    return templates.get_template(template).render(values).encode(errors="replace").decode()


def _clipped(text: str) -> str:
    """Leave out the middle of a long text."""
    if len(text) <= _LONGEST_TEXT:
        return text
    half, cut = _LONGEST_TEXT // 2, len(text) - _LONGEST_TEXT
    return f"{text[:half]}\n[... {cut:,} characters left out ...]\n{text[-half:]}"


def _evidence(verdict: Verdict) -> str:
    """Return the part of the terminal's report that the page shows as it is."""
    bare = replace(verdict, headline="", notes=(), advice="", stacks=())
    return dedent(bare.message).strip("\n")


def save_new(path: Path, data: bytes, replaces: bytes | None = None) -> None:
    """Write a file, unless that would destroy a different one.

    An existing file is overwritten only if it is equal, or if it starts with `replaces`, which
    marks a file of ours.
    """
    if path.is_file() and (size := path.stat().st_size):
        with path.open("rb") as file:
            start = file.read(len(replaces or data))
        if start != replaces and (start, size) != (data, len(data)):
            raise InputError(f"{path} holds something else: remove it, or name another file")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
