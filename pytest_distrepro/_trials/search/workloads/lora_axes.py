"""The axes of our own training step, and how their values are read from the command line."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...._model.errors import InputError
from ....lora import LoraCase
from ....lora._case import MAX_DEPTH, ROUTINGS
from ....lora._targets import FAMILIES, words
from ..spelling import read_numbers, split_words

# What the user wrote for each axis: a text for each time that its option was given.
OptionTexts = Mapping[str, Sequence[str] | None]

_SWITCH_WORDS = {"off": False, "on": True, "false": False, "true": True}


class Axis(NamedTuple):
    """The command-line option of one axis."""

    option: str
    metavar: str
    help: str
    read: Callable[[str], Sequence[Any]]  # Turns one text into one or more values.
    bare: str | None = None  # What the option means without a value.


def _read_switches(text: str) -> list[bool]:
    switches = []
    for word in split_words(text):
        if word.lower() not in _SWITCH_WORDS:
            raise ValueError(f"write on, off or off,on, not {word!r}")
        switches.append(_SWITCH_WORDS[word.lower()])
    return switches


def _read_name_set(text: str) -> list[tuple[str, ...]]:
    names = tuple(words([text]))
    if not names:
        raise ValueError("the value is empty")
    return [()] if names == ("none",) else [names]


def _read_unit_set(text: str) -> list[tuple[str, ...]]:
    names = tuple(re.findall(r"norm,\s*output|[^,\s]+", text))  # One unit's name has a comma.
    return [()] if names == ("none",) else [names]


def _read_layer_set(text: str) -> list[list[int] | None]:
    return [None] if text == "all" else [read_numbers(text)]


def _read_routings(text: str) -> list[str | None]:
    return [None if word == "off" else word for word in split_words(text)]


def _count(option: str, text: str) -> Axis:
    return Axis(option, "N", text, read_numbers)


def _switch(option: str, text: str) -> Axis:
    return Axis(option, "off,on", text, _read_switches, "on")


AXES = {
    "world_size": _count("ranks", "world size"),
    "r": _count("r", "LoRA rank"),
    "targets": Axis(
        "targets",
        "NAMES",
        "one set of families (attn, mlp, unembed), matrices (q, k, ...) or PEFT's names"
        " (qkv_proj, all-linear), or none",
        _read_name_set,
    ),
    "depth": _count("depth", "number of blocks"),
    "vocab": _count("vocab", "size of the vocabulary"),
    "adapter_layers": Axis(
        "adapter-layers", "N", "one set of blocks that get adapters, or all", _read_layer_set
    ),
    "frozen": Axis(
        "frozen", "UNITS", "one set of units to freeze by hand, or none", _read_unit_set
    ),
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
        _read_routings,
        ",".join(["off", *ROUTINGS]),
    ),
    "dora": _switch("dora", "use DoRA (default: off)"),
    "modules_to_save": Axis(
        "modules-to-save", "NAMES", "one set of modules to train whole, or none", _read_name_set
    ),
}


def read_axes(model: str, texts: OptionTexts) -> dict[str, list[Any]]:
    """Return the distinct values of each axis that was given, as a `LoraCase` holds them."""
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
            axes[name] = list(dict.fromkeys(values))
            if axis.read is read_numbers:
                axes[name].sort()
    return axes


def given_values(name: str, texts: OptionTexts) -> list[Any]:
    """Return the values of one axis as the user spelled them."""
    values: list[Any] = []
    for text in texts[name] or ():
        values.extend(AXES[name].read(text))
    return values


def _respelled(message: str) -> str:
    """Turn the choices that `LoraCase` offers in Python's spelling into the command line's."""
    return message.replace("or () for", "or none for").replace("be None, ", "be 'off', ")


def _checked(model: str, name: str, value: Any) -> Any:
    """Pass a value through a `LoraCase` whose other axes conflict with nothing."""
    if name == "world_size" and value < 2:
        raise ValueError("FSDP2 sends nothing in a world of fewer than 2 ranks")
    if value == "":
        raise ValueError("the value is empty")
    fields: dict[str, Any] = {"model": model, "targets": tuple(FAMILIES)}
    if name in ("frozen", "adapter_layers"):
        fields["depth"] = MAX_DEPTH
    if name == "modules_to_save":
        fields["targets"] = ("attn",)
    fields[name] = value
    return getattr(LoraCase(**fields), name)
