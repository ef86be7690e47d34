"""Reads what a record needs out of a `c10d::` operator's arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from operator import methodcaller
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._model.records import CONTIGUOUS, SPARSE, TRANSFERS, UNKNOWN_OP, WITH_GAPS, Splits, WholeForm
from .._torch_private import recording as private

# By the start of the operator's name, less underscores. The first match counts.
_PLAIN_NAMES = {
    "allgather": "all_gather",
    "allreduce": "all_reduce",
    "alltoall": "all_to_all",
    "reducescatter": "reduce_scatter",
    "reduce": "reduce",
    "broadcast": "broadcast",
    "gather": "gather",
    "scatter": "scatter",
    "barrier": "barrier",
    "monitoredbarrier": "monitored_barrier",
    "send": "send",
    "recv": "recv",
}
_IN_PLACE = frozenset({"all_reduce", "broadcast", "reduce"})
_FORMS: dict[str, WholeForm] = {
    "allgather_": "list",
    "reduce_scatter_": "list",
    "_allgather_base_": "tensor",
    "_reduce_scatter_base_": "tensor",
}
# The position of an argument that the operator lacks. `Operator.read` puts None in the last place.
_ABSENT = -1
_NOTHING = torch.empty(0)
_numel = methodcaller("numel")
REDUCE_OPS: dict[int | None, str] = {
    op.value: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()
}


class Arguments(NamedTuple):
    """What a call's arguments say, in a raw and hashable form. Ranks count within the group."""

    op: str
    numel_in: int | None
    numel_out: int | None
    dtype: torch.dtype | None
    device: str
    card: int | None
    reduce_op: int | None
    root: int | None
    peer: int | None
    tag: int | None
    splits: Splits | None
    asynchronous: bool
    names_device: bool
    parts: tuple[int, ...]
    layout: str | None
    shape: tuple[int, ...]
    form: WholeForm | None


def flat(tensors: Any) -> list[torch.Tensor]:
    """Return the tensors of an argument that is a tensor, a list or a list of lists."""
    if not isinstance(tensors, list):
        return [tensors]
    if tensors and isinstance(tensors[0], list):
        return [tensor for inner in tensors for tensor in inner]
    return tensors


def plain_name(operator: str) -> str:
    """Return the name that users know an operator by: "all_gather" for "_allgather_base_"."""
    bare = operator.replace("_", "")
    for start, plain in _PLAIN_NAMES.items():
        if bare.startswith(start):
            return plain
    return operator.strip("_")


class Operator:
    """Knows from the schema where one operator keeps each argument."""

    def __init__(self, name: str, operator: Any) -> None:
        names = private.argument_names(operator)
        self.op = plain_name(name)
        self.redispatch = private.redispatcher(operator)
        self._defaults = (*private.argument_defaults(operator), None)
        self._by_part = name in ("allgather_", "reduce_scatter_", "alltoall_")
        self._form = _FORMS.get(name)
        self._coalesces = "coalesced" in name
        self._has_one_tensor = self.op in _IN_PLACE | TRANSFERS and not self._coalesces

        def find(*starts: str, default: int = _ABSENT) -> int:
            return next((i for i, each in enumerate(names) if each.startswith(starts)), default)

        self.group = find("process_group")
        self.has_group = self.group != _ABSENT
        self._input = find("input", default=0)
        self._reduce_op, self._root = find("reduce_op"), find("root_rank")
        self._peer, self._tag = find("src", "dst"), find("tag")
        self._async_op, self._device_ids = find("async_op"), find("device_ids")
        self._splits = find("output_split_sizes")

    def inputs_of(self, args: Sequence[Any]) -> list[torch.Tensor]:
        return flat(args[self._input])

    def read(self, args: Sequence[Any], members: int) -> Arguments:
        """Read the arguments of one call, in a group of so many members."""
        args = (*args, *self._defaults[len(args) :])  # The dispatcher drops trailing defaults.
        outputs, inputs = flat(args[0]), flat(args[self._input])
        sample = (inputs or outputs or [_NOTHING])[0]
        received = list(map(_numel, outputs))
        sent = list(map(_numel, inputs)) if self._input else received

        numel_in = numel_out = dtype = splits = reduce_op = None
        if self._device_ids == _ABSENT:  # A barrier's tensor only stands for its device.
            dtype = sample.dtype
            if sent and self.op != "recv":
                numel_in = sum(sent)
            if received and self.op != "send":
                numel_out = sum(received)
        if self._by_part:
            splits = _uneven(sent, received, members)
        elif self._splits != _ABSENT and (args[self._splits] or args[self._splits + 1]):
            splits = Splits(
                _elements(inputs[0], args[self._splits + 1], members),
                _elements(outputs[0], args[self._splits], members),
            )
        if self._reduce_op != _ABSENT:
            reduce_op = args[self._reduce_op].op()
        device, card = _place(sample.device)
        return Arguments(
            op=self.op,
            numel_in=numel_in,
            numel_out=numel_out,
            dtype=dtype,
            device=device,
            card=card,
            reduce_op=reduce_op,
            root=args[self._root],
            peer=args[self._peer],
            tag=args[self._tag],
            splits=splits,
            asynchronous=self.op in TRANSFERS or bool(args[self._async_op]),
            names_device=bool(args[self._device_ids]),
            parts=tuple(sent) if self._coalesces else (),
            layout=_layout(sample) if self.op in _IN_PLACE and not self._coalesces else None,
            shape=sample.shape if self._has_one_tensor else (),
            form=self._form,
        )


def backend_arguments(
    method: str, device: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> Arguments:
    """Read what it takes to pair a call of a backend's method: a transfer's peer and tag."""
    nothing = Arguments._make([None] * len(Arguments._fields))
    arguments = nothing._replace(
        op=UNKNOWN_OP, device=device, asynchronous=False, parts=(), shape=()
    )
    if (op := plain_name(method)) not in TRANSFERS:
        return arguments
    numbers = [value for value in args if isinstance(value, int)]
    numbers += [kwargs[name] for name in ("dstRank", "srcRank", "tag") if name in kwargs]
    *peers, tag = numbers  # A receive from any source has no peer.
    return arguments._replace(op=op, peer=next(iter(peers), None), tag=tag)


@cache
def _place(device: torch.device) -> tuple[str, int | None]:
    """Return a device's type and index. torch builds the type anew on each read, which is slow."""
    return device.type, device.index


def _layout(tensor: torch.Tensor) -> str:
    """Say how the elements lie in memory. A backend sends them in that order."""
    if tensor.layout is not torch.strided:
        return SPARSE
    if tensor.is_contiguous():
        return CONTIGUOUS
    sizes, strides = [], []
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if size > 1:
            sizes.append(size)
            strides.append(stride)
    order = sorted(range(len(sizes)), key=strides.__getitem__, reverse=True)
    for place, dimension in enumerate(order):
        if strides[dimension] != math.prod(sizes[inner] for inner in order[place + 1 :]):
            return WITH_GAPS
    return f"with dimensions in the order {', '.join(map(str, order))}"


def _uneven(sent: list[int], received: list[int], members: int) -> Splits | None:
    """Return the size of the part for each member, if a call on lists has parts of unequal size."""
    if len({*sent, *received}) == 1:
        return None
    if not {len(sent), len(received)} <= {1, members}:  # The backend will refuse these.
        return None
    # A single tensor goes to every member, or comes from every member.
    sent = sent * (members // len(sent))
    received = received * (members // len(received))
    return Splits(tuple(sent), tuple(received))


def _elements(tensor: torch.Tensor, rows: list[int], members: int) -> tuple[int, ...]:
    """Turn the split sizes of an all-to-all, which count rows, into counts of elements."""
    if not rows:
        return (tensor.numel() // members,) * members
    return tuple(count * math.prod(tensor.shape[1:]) for count in rows)
