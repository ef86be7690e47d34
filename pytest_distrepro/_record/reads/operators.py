"""Sorts torch's operators by what they do to values."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from ..._torch_private import reads as private
from .edits import Form
from .log import stable_hash

# All names are without the underscores at their ends, so each covers its in-place form too.
_DRAWS = {
    **dict.fromkeys(("randn", "randn_like", "normal"), Form.FLOATS),
    **dict.fromkeys(("rand", "rand_like", "uniform", "bernoulli"), Form.UNIFORM),
    **dict.fromkeys(("randint", "randint_like", "random"), Form.INTEGERS),
    "multinomial": Form.INDICES,
}
_LAYERS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "convolution", "embedding", "linear")
_CHOICES = ("argmax", "argmin", "max", "min", "topk")
_READS = ("local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "linalg_check_errors")
_MOVES = (
    *("clone", "to_copy", "copy", "lift_fresh_copy", "cat", "stack", "repeat", "roll", "flip"),
    *("index", "index_select", "gather", "masked_select", "constant_pad_nd", "pin_memory"),
)
_OVERWRITES = ("masked_fill", "where", "index_put", "index_fill", "scatter", "fill", "zero")
_IGNORES_SELF = ("copy", "fill", "zero", "normal", "uniform", "random", "foreach_copy")
_TOUCHES_NO_VALUES = ("set", "resize", "record_stream", "wait_tensor", "unsafe_view", "is_pinned")


class OperatorTraits:
    """What the tracker needs to know of one operator."""

    def __init__(self, operator: Any) -> None:
        self.schema = private.schema_of(operator)
        self.name = name = self.schema.name.strip("_")
        self.identity = stable_hash(name)
        tags = operator.tags
        self.is_view = operator.is_view or torch.Tag.inplace_view in tags
        self.is_view |= name in _TOUCHES_NO_VALUES
        self.may_communicate = self.schema.namespace in private.COLLECTIVE_NAMESPACES
        self.is_seeded = torch.Tag.nondeterministic_seeded in tags
        self.draws = _DRAWS.get(name)
        # A layer of a model. Its result counts as data, and it may run out of memory.
        self.is_layer = name in _LAYERS or "scaled_dot_product" in name or "rnn" in name
        self.chooses = name in _CHOICES
        self.reads_values = name in _READS
        self.reads_sizes = torch.Tag.dynamic_output_shape in tags or name == "unique2"
        self.tests_equality = name in ("eq", "ne", "isin")
        self.tests_order = name in ("lt", "le", "gt", "ge")
        self.moves = name in _MOVES or name in _OVERWRITES
        self.overwrites = name in _OVERWRITES
        self.takes_only_shapes = name.endswith("_like") or name.startswith("new_")
        self.works_on_lists = name.startswith(("foreach_", "fused_adam", "fused_sgd"))
        self.unread = self.schema.outs  # The arguments whose old values do not matter.
        if name in _IGNORES_SELF and self.schema.written:
            self.unread |= {"self"}


traits_of = cache(OperatorTraits)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors in an argument or a result whose values can be followed."""
    if isinstance(value, torch.Tensor):
        if private.has_plain_storage(value):
            yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from tensors_in(part)
