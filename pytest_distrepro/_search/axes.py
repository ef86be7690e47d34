"""The axes of a search, and how their values and faults are spelled on a command line."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .. import faults
from .._model.errors import InputError
from .._model.faults import Fault
from ..lora import LoraCase
from ..lora._case import FAMILIES, MAX_DEPTH, ROUTINGS
from .workload import MOST_CASES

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
        "one set of families (attn, mlp, unembed) or matrices (q, k, ...), or none",
        lambda text: [() if text == "none" else text.strip(", ")],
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
}


def read_axes(model: str, texts: Mapping[str, Sequence[str] | None]) -> dict[str, list[Any]]:
    try:
        LoraCase(model=model)
    except ValueError as error:
        raise InputError(f"--model: {error}") from None
    axes: dict[str, list[Any]] = {"model": [model]}
    for name, axis in AXES.items():
        try:
            values = [_checked(name, v) for text in texts[name] or () for v in axis.read(text)]
        except ValueError as error:
            raise InputError(f"--{axis.option}: {_respelled(str(error))}") from None
        if values:
            distinct = list(dict.fromkeys(values))
            axes[name] = sorted(distinct) if axis.read is _numbers else distinct
    return axes


def _respelled(message: str) -> str:
    """`LoraCase` offers its choices as they are written in Python."""
    return message.replace("or () for", "or none for").replace("be None, ", "be 'off', ")


def _checked(name: str, value: Any) -> Any:
    """The value as a case holds it."""
    if name == "world_size" and value < 2:
        raise ValueError("FSDP2 sends nothing in a world of fewer than 2 ranks")
    if value == "":
        raise ValueError("the value is empty")
    room = {"depth": MAX_DEPTH} if name in ("frozen", "adapter_layers") else {}
    return getattr(LoraCase(**{"targets": tuple(FAMILIES), **room, name: value}), name)


def value_text(name: str, value: Any) -> str:
    """As it is written on the command line."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple | list):
        return ",".join(map(str, value)).replace(", ", ",") or "none"
    if value is None:
        return {"routing": "off", "adapter_layers": "all"}.get(name, "default")
    return str(value)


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
