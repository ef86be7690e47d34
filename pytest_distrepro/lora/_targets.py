"""How LoRA's targets are spelled: by family, by a Llama's matrix, or as PEFT takes them."""

import re
from collections.abc import Iterable, Sequence

FAMILIES = {"attn": ("q", "k", "v", "o"), "mlp": ("gate", "up", "down"), "unembed": ("unembed",)}
MATRICES = tuple(matrix for family in FAMILIES.values() for matrix in family)
TRANSFORMERS_NAMES = {matrix: f"{matrix}_proj" for matrix in MATRICES} | {"unembed": "lm_head"}
ALL_LINEAR = "all-linear"

_OUR_NAMES = {matrix: (matrix,) for matrix in MATRICES} | FAMILIES
_LLAMA_NAMES = _OUR_NAMES | {name: (matrix,) for matrix, name in TRANSFORMERS_NAMES.items()}


def words(given: Iterable[object]) -> list[str]:
    """Names, however they are separated, and less the brackets and quotes of a pasted list."""
    text = " ".join(map(str, given)).strip()
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    names = (name.strip("'\"") for name in text.replace(",", " ").split())
    return list(dict.fromkeys(filter(None, names)))


def is_pattern(name: str) -> bool:
    """PEFT takes a regular expression in place of a list of names."""
    return bool(re.search(r"[*+?|(\[\\]", name))


def is_llamas(names: Iterable[str]) -> bool:
    return all(name in _LLAMA_NAMES for name in names)


def llama_targets(names: Iterable[str]) -> tuple[str, ...]:
    """In a fixed order, with a whole family under its own name."""
    known = _LLAMA_NAMES | {ALL_LINEAR: (*FAMILIES["attn"], *FAMILIES["mlp"])}
    chosen: set[str] = set()
    for name in names:
        if name not in known:
            choices = ", ".join(dict.fromkeys((*FAMILIES, *MATRICES, ALL_LINEAR)))
            raise ValueError(f"unknown target {name!r}: choose from {choices}, or () for no LoRA")
        chosen.update(known[name])
    targets: list[str] = []
    for family, matrices in FAMILIES.items():
        targets += [family] if chosen >= set(matrices) else [m for m in matrices if m in chosen]
    return tuple(targets)


def peft_targets(names: Iterable[str]) -> tuple[str, ...]:
    """As they were spelled, since only the model can say which of them mean the same."""
    order = list(dict.fromkeys((*FAMILIES, *MATRICES)))
    given = set(names)
    if len(given) > 1 and (pattern := next(filter(is_pattern, sorted(given)), None)):
        raise ValueError(f"the pattern {pattern!r} must be the only target, and have no comma")
    return (*(name for name in order if name in given), *sorted(given - set(order)))


def subsets(names: Sequence[str]) -> list[tuple[str, ...]]:
    """All but the empty one, the smallest first."""
    masks = sorted(range(1, 2 ** len(names)), key=int.bit_count)
    return [tuple(name for bit, name in enumerate(names) if mask >> bit & 1) for mask in masks]


def by_unit(targets: Sequence[str]) -> list[tuple[str, ...]]:
    """Those of the blocks, and the head's, since a message comes from one unit alone."""
    head = tuple(name for name in targets if name in ("unembed", TRANSFORMERS_NAMES["unembed"]))
    return list(filter(None, [tuple(name for name in targets if name not in head), head]))
