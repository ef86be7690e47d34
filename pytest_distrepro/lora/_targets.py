"""How LoRA's targets are spelled.

A *target* says where adapters go. It is a Llama's matrix, such as "q"; a *family* of matrices, such
as "attn"; or anything that PEFT takes, such as "qkv_proj" or a regular expression.
"""

import re
from collections.abc import Iterable, Sequence

FAMILIES = {"attn": ("q", "k", "v", "o"), "mlp": ("gate", "up", "down"), "unembed": ("unembed",)}
MATRICES = tuple(matrix for family in FAMILIES.values() for matrix in family)
TRANSFORMERS_NAMES = {matrix: f"{matrix}_proj" for matrix in MATRICES} | {"unembed": "lm_head"}
ALL_LINEAR = "all-linear"

_OUR_NAMES = {matrix: (matrix,) for matrix in MATRICES} | FAMILIES
_LLAMA_NAMES = _OUR_NAMES | {name: (matrix,) for matrix, name in TRANSFORMERS_NAMES.items()}


def words(given: Iterable[object]) -> list[str]:
    """Split names at commas and spaces, and drop the brackets and quotes of a pasted list."""
    text = " ".join(map(str, given)).strip()
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    names = (name.strip("'\"") for name in text.replace(",", " ").split())
    return list(dict.fromkeys(filter(None, names)))


def is_pattern(name: str) -> bool:
    """Return whether this is a regular expression, which PEFT takes in place of names."""
    return bool(re.search(r"[*+?|(\[\\]", name))


def is_llamas(names: Iterable[str]) -> bool:
    """Return whether each name is that of a Llama's matrix, or of a family."""
    return all(name in _LLAMA_NAMES for name in names)


def llama_targets(names: Iterable[str]) -> tuple[str, ...]:
    """Return a Llama's targets in a fixed order, with a whole family under its own name."""
    known = _LLAMA_NAMES | {ALL_LINEAR: (*FAMILIES["attn"], *FAMILIES["mlp"])}
    chosen: set[str] = set()
    for name in names:
        if name not in known:
            choices = ", ".join(dict.fromkeys((*FAMILIES, *MATRICES, ALL_LINEAR)))
            raise ValueError(f"unknown target {name!r}: choose from {choices}, or () for no LoRA")
        chosen.update(known[name])
    targets: list[str] = []
    for family, matrices in FAMILIES.items():
        if chosen.issuperset(matrices):
            targets.append(family)
        else:
            targets += [matrix for matrix in matrices if matrix in chosen]
    return tuple(targets)


def peft_targets(names: Iterable[str]) -> tuple[str, ...]:
    """Sort the targets and keep their spelling, as only the model knows which mean the same."""
    order = list(dict.fromkeys((*FAMILIES, *MATRICES)))
    given = set(names)
    if len(given) > 1 and (pattern := next(filter(is_pattern, sorted(given)), None)):
        raise ValueError(f"the pattern {pattern!r} must be the only target, and have no comma")
    return (*(name for name in order if name in given), *sorted(given - set(order)))


def subsets(names: Sequence[str]) -> list[tuple[str, ...]]:
    """Return every subset but the empty one, the smallest first."""
    masks = sorted(range(1, 2 ** len(names)), key=int.bit_count)
    return [tuple(name for bit, name in enumerate(names) if mask >> bit & 1) for mask in masks]


def by_unit(targets: Sequence[str]) -> list[tuple[str, ...]]:
    """Split targets into the blocks' and the head's, since a message comes from one unit."""
    head = tuple(name for name in targets if name in ("unembed", TRANSFORMERS_NAMES["unembed"]))
    return list(filter(None, [tuple(name for name in targets if name not in head), head]))
