"""Reads the axes of the user's own script from the command line."""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence
from typing import Any

from ...._model.errors import InputError
from ...._storage.search_report import ROW_FIELDS
from ..spelling import RANGE, read_numbers
from .lora_axes import AXES, OptionTexts

AXIS_NAME = r"[A-Za-z][\w-]*"
# A script shares these options with our own step. Its other axes are given with `--axis`.
OPTIONS = {name: AXES[name].option for name in ("world_size", "r", "targets")}
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def read_script_axes(texts: OptionTexts, own_axes: Sequence[str]) -> dict[str, list[Any]]:
    """Return each axis's values, simplest first. `own_axes` are the texts of `--axis`.

    Targets keep the user's spelling, because it is the script that interprets them.
    """
    given: list[tuple[str, str]] = []
    for name, axis in AXES.items():
        if texts[name] and name not in OPTIONS:
            raise InputError(
                f"--{axis.option} is an axis of our own training step."
                f" For a script, write --axis {axis.option}=VALUES and pass it {{{axis.option}}}"
            )
        given += [(name, text) for text in texts[name] or ()]
    given += map(_name_and_values, own_axes)

    axes: dict[str, list[Any]] = {}
    for name, text in given:
        if name in OPTIONS:
            option, read = f"--{OPTIONS[name]}", AXES[name].read
        else:
            option, read = f"--axis {name}", _read_values
        try:
            axes.setdefault(name, []).extend(read(text))
        except ValueError as error:
            raise InputError(f"{option}: {error}") from None
    return {name: _simplest_first(values) for name, values in axes.items()}


def _name_and_values(text: str) -> tuple[str, str]:
    name, equals, values = map(str.strip, text.partition("="))
    if not equals or not re.fullmatch(AXIS_NAME, name):
        raise InputError(f"--axis must look like lr=1e-4,3e-4 or steps=1..8, not {text!r}")
    if name in ROW_FIELDS:
        raise InputError(f"--axis {name}: results have a field of that name, so choose another")
    if name == "ranks":
        name = "world_size"
    return name, values


def _read_values(text: str) -> list[int | str]:
    """Read a row of CSV. A word becomes a number only if it would be written back unchanged."""
    try:
        (row,) = csv.reader([text], skipinitialspace=True)
    except csv.Error as error:
        raise ValueError(str(error)) from None
    values: list[int | str] = []
    for word in map(str.strip, row):
        if ".." in word and RANGE.fullmatch(word):
            values += read_numbers(word)
        elif _WHOLE_NUMBER.fullmatch(word):
            values.append(int(word))
        else:
            values.append(word)
    if not values:
        raise ValueError("it has no values")
    return values


def _simplest_first(values: list[Any]) -> list[Any]:
    """Sort whole numbers by size. Other values keep their order, and a mixture becomes text."""
    types = set(map(type, values))
    if types == {int}:
        return sorted(set(values))
    if int in types:
        values = [str(value) for value in values]
    return list(dict.fromkeys(values))
