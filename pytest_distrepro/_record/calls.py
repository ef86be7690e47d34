"""Turns the circumstances of a collective or transfer into its record.

A training loop makes the same few calls again and again. So the recorder gathers only the raw
`Circumstances` of each call, and looks them up. A `Call` is made the first time that they are seen.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._model import backends
from .._model.records import TRANSFERS, Collective, Group, Phase
from .._torch_private import nccl
from .operators import REDUCE_OPS, Arguments
from .sites import CallSite
from .units import Purpose


class Circumstances(NamedTuple):
    """Everything that a record is made from, in the form that is quickest to look up."""

    arguments: Arguments
    group_name: str
    site: CallSite
    caller: CallSite  # Where the user's line is, which may be on another thread.
    in_backward: bool
    purpose: Purpose
    thread: str | None
    handling: str | None  # The exception that the program is handling, if any.
    opens_batch: bool
    coalescing: bool


@dataclass(slots=True, eq=False)
class Call:
    """A record, with the facts about it that the recorder needs each time it is issued."""

    circumstances: Circumstances
    record: Collective
    group: Group
    backend: backends.Backend  # The one that carries it.
    is_launched: bool  # It takes a place in the queue of an NCCL communicator.
    reduces_gradients: bool
    number: int = -1  # The supervisor knows the record by this, once it has been sent.


def describe(circumstances: Circumstances, group: Group, process_group: Any) -> Call:
    record = _record(circumstances, group, process_group)
    backend = backends.carrying(record)
    # NCCL drops an empty collective, and has nothing to order in a group of one.
    is_launched = backend.on_gpu and len(group.ranks) > 1 and not backends.is_empty(record)
    reduces_gradients = circumstances.in_backward and record.op in ("all_reduce", "reduce_scatter")
    return Call(circumstances, record, group, backend, is_launched, reduces_gradients)


def has_nccl(process_group: Any) -> bool:
    """Return whether NCCL carries this group's calls on CUDA tensors. gloo can carry them too."""
    return backends.NCCL.name in nccl.cuda_backend(process_group)


def _record(call: Circumstances, group: Group, process_group: Any) -> Collective:
    arguments, site, purpose = call.arguments, call.site, call.purpose
    global_ranks: dict[int | None, int] = dict(enumerate(group.ranks))
    stack, issuer = site.stack, site.issuer
    if call.caller is not site:
        stack = call.caller.stack + site.stack
        if not site.codes:  # Only DDP's reducer calls from a thread that runs no Python.
            issuer = "ddp"

    is_transfer = arguments.op in TRANSFERS
    on_card = arguments.device == backends.NCCL.device
    on_nccl = on_card and has_nccl(process_group)
    has_pairs = backends.named(group.nccl).has_pairs(eager=group.eager)
    batched = is_transfer and (call.coalescing or "batch_isend_irecv" in site.api)
    return Collective(
        op=arguments.op,
        group=group.name,
        numel_in=arguments.numel_in,
        numel_out=arguments.numel_out,
        dtype=str(arguments.dtype).removeprefix("torch.") if arguments.dtype else None,
        unit=purpose.unit,
        phase=_phase(call),
        stack=stack,
        reduce_op=REDUCE_OPS.get(arguments.reduce_op),
        root=global_ranks.get(arguments.root),
        peer=global_ranks.get(arguments.peer),
        tag=arguments.tag,
        splits=arguments.splits,
        device=arguments.device,
        asynchronous=arguments.asynchronous and not site.api & TRANSFERS,
        batched=batched,
        issuer=issuer,
        thread=call.thread,
        handling=call.handling,
        names_device=arguments.names_device,
        model=purpose.model,
        fsdp1=purpose.fsdp1,
        params=purpose.params,
        gradients=purpose.gradients,
        opens_pass=purpose.opens_pass,
        opens_batch=batched and call.opens_batch,
        pairwise=is_transfer and on_nccl and not batched and has_pairs,
        through_host=on_card and not on_nccl,
        parts=arguments.parts,
        layout=arguments.layout,
        form=arguments.form,
        shape=tuple(arguments.shape),
        misguesses_card=on_nccl and _misguesses_card(arguments),
    )


def _phase(call: Circumstances) -> Phase:
    if call.in_backward:
        return "backward"
    if call.site.in_module or call.purpose.forward:
        return "forward"
    return "other"


def _misguesses_card(arguments: Arguments) -> bool:
    """A barrier that is told no GPU takes the rank's number, modulo the number of GPUs."""
    if arguments.op != "barrier" or arguments.names_device:
        return False
    return dist.get_rank() % torch.cuda.device_count() != arguments.card
