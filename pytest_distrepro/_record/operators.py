"""Reads what a record needs out of a `c10d::` operator's arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._model.records import TRANSFERS, Splits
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
_NOTHING = torch.empty(0)
REDUCE_OPS: dict[int | None, str] = {
    op.value: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()
}


class Arguments(NamedTuple):
    """Raw and hashable, as it is looked up on every call. Ranks count within the group."""

    op: str
    numel_in: int | None
    numel_out: int | None
    dtype: torch.dtype | None
    device: str
    reduce_op: int | None
    root: int | None
    peer: int | None
    tag: int | None
    splits: Splits | None
    asynchronous: bool
    names_device: bool


def flat(tensors: Any) -> list[torch.Tensor]:
    if not isinstance(tensors, list):
        return [tensors]
    if tensors and isinstance(tensors[0], list):
        return [tensor for inner in tensors for tensor in inner]
    return tensors


def plain_name(operator: str) -> str:
    bare = operator.replace("_", "")
    known = (plain for start, plain in _PLAIN_NAMES.items() if bare.startswith(start))
    return next(known, operator.strip("_"))


class Operator:
    """Knows from the schema where one operator keeps each argument."""

    def __init__(self, name: str, operator: Any) -> None:
        names = private.argument_names(operator)
        self.op = plain_name(name)
        self.carry_on: Callable[..., Any] = private.redispatcher(operator)
        self._defaults = private.argument_defaults(operator)
        self._by_part = name in ("allgather_", "reduce_scatter_", "alltoall_")

        def find(*starts: str) -> int | None:
            return next((i for i, each in enumerate(names) if each.startswith(starts)), None)

        self.group = find("process_group")
        self._input = find("input") or 0
        self._reduce_op, self._root = find("reduce_op"), find("root_rank")
        self._peer, self._tag = find("src", "dst"), find("tag")
        self._async_op, self._device_ids = find("async_op"), find("device_ids")
        self._splits = find("output_split_sizes")

    def read(self, args: Sequence[Any], members: int) -> Arguments:
        args = (*args, *self._defaults[len(args) :])  # The dispatcher drops trailing defaults.
        outputs, inputs = flat(args[0]), flat(args[self._input])
        sample = (inputs or outputs or [_NOTHING])[0]
        received = [tensor.numel() for tensor in outputs]
        sent = [tensor.numel() for tensor in inputs] if self._input else received

        numel_in = numel_out = dtype = splits = reduce_op = None
        if self._device_ids is None:  # A barrier's tensor only stands for its device.
            dtype = sample.dtype
            if sent and self.op != "recv":
                numel_in = sum(sent)
            if received and self.op != "send":
                numel_out = sum(received)
        if self._by_part:
            splits = _uneven(sent, received, members)
        elif self._splits is not None and (args[self._splits] or args[self._splits + 1]):
            splits = Splits(
                _elements(inputs[0], args[self._splits + 1], members),
                _elements(outputs[0], args[self._splits], members),
            )
        if self._reduce_op is not None:
            reduce_op = args[self._reduce_op].op()
        return Arguments(
            op=self.op,
            numel_in=numel_in,
            numel_out=numel_out,
            dtype=dtype,
            device=_device_type(sample.device),
            reduce_op=reduce_op,
            root=_at(args, self._root),
            peer=_at(args, self._peer),
            tag=_at(args, self._tag),
            splits=splits,
            asynchronous=self.op in TRANSFERS or bool(_at(args, self._async_op)),
            names_device=bool(_at(args, self._device_ids)),
        )


def _at(args: Sequence[Any], position: int | None) -> Any:
    return None if position is None else args[position]


@cache
def _device_type(device: torch.device) -> str:
    """torch builds the string anew on each read, which is slow."""
    return device.type


def _uneven(sent: list[int], received: list[int], members: int) -> Splits | None:
    if len({*sent, *received}) == 1 or {len(sent), len(received)} - {1, members}:
        return None
    return Splits(*(tuple(parts * (members // len(parts))) for parts in (sent, received)))


def _elements(tensor: torch.Tensor, rows: list[int], members: int) -> tuple[int, ...]:
    if not rows:
        return (tensor.numel() // members,) * members
    return tuple(count * math.prod(tensor.shape[1:]) for count in rows)
