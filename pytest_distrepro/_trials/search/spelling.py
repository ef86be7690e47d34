"""How numbers, an axis's values and faults are written on the command line."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable
from typing import Any

from ... import faults
from ..._model.errors import InputError
from ..._model.faults import Fault
from .workload import MOST_CONFIGURATIONS

RANGE = re.compile(r"([0-9]{1,18})(?:(?:\.\.|-)([0-9]{1,18}))?")  # As in 8, 1..64 or 1-64.


def split_words(text: str) -> list[str]:
    """Split at commas and spaces. An empty text gives one empty word, for its reader to refuse."""
    return text.replace(",", " ").split() or [""]


def _read_range(text: str) -> range:
    match = RANGE.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not a number, or a range such as 1..64")
    first, last = int(match[1]), int(match[2] or match[1])
    if last < first:
        raise ValueError(f"{text} is empty: put the smaller number first")
    return range(first, last + 1)


def read_numbers(text: str) -> list[int]:
    """Read numbers and ranges, such as "1..4,8"."""
    ranges = [_read_range(word) for word in split_words(text)]
    if sum(map(len, ranges)) > MOST_CONFIGURATIONS:
        raise ValueError(f"that is over the limit of {MOST_CONFIGURATIONS} values")
    numbers: list[int] = []
    for each in ranges:
        numbers.extend(each)
    return numbers


def value_text(value: Any, unset: str) -> str:
    """Return an axis's value as the user would write it. `unset` is the word for None."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple | list):
        return ",".join(map(str, value)).replace(", ", ",") or "none"
    if value is None:
        return unset
    return str(value) or "(empty)"


_SELECTOR_READERS: dict[str, Callable[[str], Any]] = {
    "op": str,
    "unit": str,
    "ranks": read_numbers,
    "numel": _read_range,
    "at": int,
    "seconds": float,
}


def read_fault(text: str) -> Fault:
    """Read the value of `--inject`, such as "stall op=reduce_scatter numel=419840..1055232"."""
    try:
        action, *words = shlex.split(text) or [""]
        if action not in faults.__all__:
            raise ValueError(f"start with one of {', '.join(faults.__all__)}")
        selectors = {}
        for word in words:
            name, equals, value = word.partition("=")
            if name not in _SELECTOR_READERS or not equals:
                known = "=, ".join(_SELECTOR_READERS)
                raise ValueError(f"{word!r} does not start with one of {known}=")
            selectors[name] = _SELECTOR_READERS[name](value)
        if (action == "delay") != ("seconds" in selectors):
            raise ValueError("a delay, and nothing else, takes seconds=")
        fault: Fault = getattr(faults, action)(**selectors)
    except ValueError as error:
        raise InputError(f"--inject {text!r}: {error}") from None
    return fault
