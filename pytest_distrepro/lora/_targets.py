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

Targets = tuple[str, ...]

_OUR_NAMES = {matrix: (matrix,) for matrix in MATRICES} | FAMILIES
_LLAMA_NAMES = _OUR_NAMES | {name: (matrix,) for matrix, name in TRANSFORMERS_NAMES.items()}


def words(given: Iterable[object]) -> list[str]:
    """Split names at commas and spaces, and drop the brackets and quotes of a pasted list."""
    text = " ".join(map(str, given)).strip()
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    names = (name.strip("'\"") for name in text.replace(",", " ").split())
    return list(dict.fromkeys(filter(None, names)))


def matrices_of(targets: Iterable[str]) -> tuple[str, ...]:
    """Return the targets with each family replaced by its matrices."""
    matrices: list[str] = []
    for target in targets:
        matrices += FAMILIES.get(target, (target,))
    return tuple(matrices)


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
    patterns = sorted(filter(is_pattern, given))
    if patterns and len(given) > 1:
        raise ValueError(f"the pattern {patterns[0]!r} must be the only target, and have no comma")
    ours = [name for name in order if name in given]
    return (*ours, *sorted(given - set(order)))


def subsets(names: Sequence[str]) -> list[tuple[str, ...]]:
    """Return every subset but the empty one, the smallest first.

    The strategies draw from this list, so its order decides what a seed gives.
    """
    found = []
    for mask in sorted(range(1, 2 ** len(names)), key=int.bit_count):
        found.append(tuple(name for bit, name in enumerate(names) if mask >> bit & 1))
    return found


def by_unit(targets: Sequence[str]) -> list[tuple[str, ...]]:
    """Split targets into the blocks' and the head's, since a message comes from one unit."""
    blocks, head = [], []
    for name in targets:
        if name in ("unembed", TRANSFORMERS_NAMES["unembed"]):
            head.append(name)
        else:
            blocks.append(name)
    return [tuple(names) for names in (blocks, head) if names]
