"""Fills the templates of the commands' plain text."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._model.text import ranks_text, shortened, table
from .documents import render


def text_of(template: str, **values: Any) -> str:
    helpers = {"columns": _columns, "shortened": shortened, "ranks_text": ranks_text}
    return render(template, **helpers, **values).strip("\n")


def paragraphs_of(template: str, **values: Any) -> list[str]:
    """Return a template's paragraphs, each on one line however the template wraps it."""
    paragraphs = text_of(template, **values).split("\n\n")
    return [each.strip().replace("\n", " ") for each in paragraphs if each.strip()]


def _columns(caller: Callable[[], str]) -> str:
    """Align the body of `{% call columns() %}`, whose cells are separated by " | "."""
    rows = [line.split(" | ") for line in caller().splitlines()]
    return "".join(f"{line}\n" for line in table(rows))
