"""The axes of a search, and how their values and faults are spelled on a command line."""

from __future__ import annotations

import csv
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .. import faults
from .._model.errors import InputError
from .._model.faults import Fault
from ..lora import LoraCase
from ..lora._case import MAX_DEPTH, ROUTINGS
from ..lora._targets import FAMILIES, words
from .workload import MOST_CASES

AXIS_NAME = r"[A-Za-z][\w-]*"  # Of a script's own axis.
_SCRIPT_OPTIONS = ("world_size", "r", "targets")
_ROW_FIELDS = ("case", "outcome", "runs", "numel", "message")
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_RANGE = re.compile(r"([0-9]{1,18})(?:(?:\.\.|-)([0-9]{1,18}))?")
_SWITCH = {"off": False, "on": True, "false": False, "true": True}


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split() or [""]


def _span(text: str) -> range:
    if not (match := _RANGE.fullmatch(text)):
        raise ValueError(f"{text!r} is not a number, or a range such as 1..64")
    if not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise ValueError(f"{text} is empty: put the smaller number first")
    return span


def _numbers(text: str) -> list[int]:
    spans = [_span(word) for word in _words(text)]
    if sum(map(len, spans)) > MOST_CASES:
        raise ValueError(f"that is over the limit of {MOST_CASES} values")
    return [number for span in spans for number in span]


def _switches(text: str) -> list[bool]:
    if unknown := [word for word in _words(text) if word.lower() not in _SWITCH]:
        raise ValueError(f"write on, off or off,on, not {unknown[0]!r}")
    return [_SWITCH[word.lower()] for word in _words(text)]


def _names(text: str) -> list[tuple[str, ...]]:
    if not (names := tuple(words([text]))):
        raise ValueError("the value is empty")
    return [() if names == ("none",) else names]


def _units(text: str) -> list[tuple[str, ...]]:
    names = re.findall(r"norm,\s*output|[^,\s]+", text)
    return [() if names == ["none"] else tuple(names)]


class Axis(NamedTuple):
    option: str
    metavar: str
    help: str
    read: Callable[[str], Sequence[Any]]
    bare: str | None = None  # What the option means without a value.


def _count(option: str, text: str) -> Axis:
    return Axis(option, "N", text, _numbers)


def _switch(option: str, text: str) -> Axis:
    return Axis(option, "off,on", text, _switches, "on")


AXES = {
    "world_size": _count("ranks", "world size"),
    "r": _count("r", "LoRA rank"),
    "targets": Axis(
        "targets",
        "NAMES",
        "one set of families (attn, mlp, unembed), matrices (q, k, ...) or PEFT's names"
        " (qkv_proj, all-linear), or none",
        _names,
    ),
    "depth": _count("depth", "number of blocks"),
    "vocab": _count("vocab", "size of the vocabulary"),
    "adapter_layers": Axis(
        "adapter-layers",
        "N",
        "one set of blocks that get adapters, or all",
        lambda text: [None if text == "all" else _numbers(text)],
    ),
    "frozen": Axis("frozen", "UNITS", "one set of units to freeze by hand, or none", _units),
    "reshard_after_forward": _switch("reshard-after-forward", "free gathered weights"),
    "keep_frozen_gathered": _switch("keep-frozen-gathered", "do not reshard frozen units"),
    "mixed_precision": _switch("mixed-precision", "compute in bfloat16"),
    "activation_checkpointing": _switch("activation-checkpointing", "recompute each block"),
    "accumulation": _count("accumulation", "microbatches in a step"),
    "replicas": _count("replicas", "above 1, HSDP"),
    "routing": Axis(
        "routing",
        "off,adapter,expert",
        "let the last rank skip an adapter or an expert, which is a real bug (default: off)",
        lambda text: [None if word == "off" else word for word in _words(text)],
        ",".join(["off", *ROUTINGS]),
    ),
    "dora": _switch("dora", "use DoRA (default: off)"),
    "modules_to_save": Axis(
        "modules-to-save", "NAMES", "one set of modules to train whole, or none", _names
    ),
}


def read_axes(model: str, texts: Mapping[str, Sequence[str] | None]) -> dict[str, list[Any]]:
    try:
        LoraCase(model=model)
    except ValueError as error:
        raise InputError(f"--model: {error}") from None
    axes: dict[str, list[Any]] = {"model": [model]}
    for name, axis in AXES.items():
        try:
            values = [_checked(model, name, value) for value in given_values(name, texts)]
        except ValueError as error:
            raise InputError(f"--{axis.option}: {_respelled(str(error))}") from None
        if values:
            distinct = list(dict.fromkeys(values))
            axes[name] = sorted(distinct) if axis.read is _numbers else distinct
    return axes


def given_values(name: str, texts: Mapping[str, Sequence[str] | None]) -> list[Any]:
    """As they were spelled."""
    return [value for text in texts[name] or () for value in AXES[name].read(text)]


def read_script_axes(
    texts: Mapping[str, Sequence[str] | None], own: Sequence[str]
) -> dict[str, list[Any]]:
    """`own` are the values of --axis. Targets reach a script as they were spelled."""
    texts = {name: list(texts[name] or ()) for name in AXES}
    if misplaced := [option_of(n) for n in AXES if texts[n] and n not in _SCRIPT_OPTIONS]:
        raise InputError(
            f"--{misplaced[0]} is an axis of our own training step."
            f" For a script, write --axis {misplaced[0]}=VALUES and pass it {{{misplaced[0]}}}"
        )
    given = [(name, text) for name in _SCRIPT_OPTIONS for text in texts[name] or ()]
    for text in own:
        name, equals, values = map(str.strip, text.partition("="))
        if not equals or not re.fullmatch(AXIS_NAME, name):
            raise InputError(f"--axis must look like lr=1e-4,3e-4 or steps=1..8, not {text!r}")
        if name in _ROW_FIELDS:
            raise InputError(f"--axis {name}: results have a field of that name, so choose another")
        given.append(("world_size" if name == "ranks" else name, values))
    axes: dict[str, list[Any]] = {}
    for name, text in given:
        is_option = name in _SCRIPT_OPTIONS
        try:
            axes.setdefault(name, []).extend((AXES[name].read if is_option else _values)(text))
        except ValueError as error:
            option = f"--{option_of(name)}" if is_option else f"--axis {name}"
            raise InputError(f"{option}: {error}") from None
    return {name: _simplest_first(values) for name, values in axes.items()}


def _values(text: str) -> list[int | str]:
    """Only what would be written back in the same way becomes a number."""
    values: list[int | str] = []
    try:
        (row,) = csv.reader([text], skipinitialspace=True)
    except csv.Error as error:
        raise ValueError(str(error)) from None
    for word in map(str.strip, row):
        if ".." in word and _RANGE.fullmatch(word):
            values += _numbers(word)
        else:
            values.append(int(word) if _WHOLE_NUMBER.fullmatch(word) else word)
    if not values:
        raise ValueError("it has no values")
    return values


def _simplest_first(values: list[Any]) -> list[Any]:
    """Whole numbers by size. Anything else keeps the order that it was given in."""
    kinds = set(map(type, values))
    if kinds == {int}:
        return sorted(set(values))
    return list(dict.fromkeys(map(str, values) if int in kinds else values))


def _respelled(message: str) -> str:
    """`LoraCase` offers its choices as they are written in Python."""
    return message.replace("or () for", "or none for").replace("be None, ", "be 'off', ")


def _checked(model: str, name: str, value: Any) -> Any:
    """The value as a case holds it."""
    if name == "world_size" and value < 2:
        raise ValueError("FSDP2 sends nothing in a world of fewer than 2 ranks")
    if value == "":
        raise ValueError("the value is empty")
    room = {"depth": MAX_DEPTH} if name in ("frozen", "adapter_layers") else {}
    targets = ("attn",) if name == "modules_to_save" else tuple(FAMILIES)
    return getattr(LoraCase(**{"model": model, "targets": targets, **room, name: value}), name)


def value_text(name: str, value: Any) -> str:
    """As it is written on the command line."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple | list):
        return ",".join(map(str, value)).replace(", ", ",") or "none"
    if value is None:
        return {"routing": "off", "adapter_layers": "all"}.get(name, "default")
    return str(value) or "(empty)"


def option_of(name: str) -> str:
    return AXES[name].option if name in AXES else name


def read_fault(text: str) -> Fault:
    """From "stall op=reduce_scatter numel=419840..1055232"."""
    readers: dict[str, Callable[[str], Any]] = {
        "op": str,
        "unit": str,
        "ranks": _numbers,
        "numel": _span,
        "at": int,
        "seconds": float,
    }
    try:
        action, *words = shlex.split(text) or [""]
        if action not in faults.__all__:
            raise ValueError(f"start with one of {', '.join(faults.__all__)}")
        selectors = {}
        for word in words:
            name, equals, value = word.partition("=")
            if name not in readers or not equals:
                raise ValueError(f"{word!r} does not start with one of {'=, '.join(readers)}=")
            selectors[name] = readers[name](value)
        if (action == "delay") != ("seconds" in selectors):
            raise ValueError("a delay, and nothing else, takes seconds=")
        fault: Fault = getattr(faults, action)(**selectors)
    except ValueError as error:
        raise InputError(f"--inject {text!r}: {error}") from None
    return fault
