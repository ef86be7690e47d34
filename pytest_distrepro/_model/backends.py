"""What differs between backends: what blocks, what is ordered, and what can finish alone.

Other code asks these objects, and never compares a backend's or a device's name.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from .records import Collective

# No member can finish one of these before every member has joined it.
_NEED_EVERYONE = frozenset({"all_reduce", "all_gather", "reduce_scatter"})


@dataclass(frozen=True)
class Backend:
    name: str
    device: str  # The type of device whose tensors it carries.
    on_gpu: bool = False  # Each rank needs a card.
    simulated: bool = False  # One rank runs alone, without weights.

    # What blocks.
    host_runs_ahead: bool = False  # A call and its `wait()` return once the op is enqueued.
    connects_on_first_use: bool = False  # So issuing a call can block, even an asynchronous one.

    # What is ordered.
    matches_tags: bool = True  # Otherwise transfers pair by their order alone.
    one_work_per_batch: bool = False  # A batch of transfers is one unit, with one handle.

    # What can finish alone.
    buffers_sends: bool = False  # A small send may finish before its receive is posted.
    dropping_cancels: bool = True  # Freeing a transfer's handle cancels the transfer.

    # What its flight recorder shows.
    dumps_transfers: bool = False
    dumps_completion: bool = False  # Otherwise a call that timed out looks like one that finished.

    def can_finish_alone(self, record: Collective) -> bool:
        """Whether the call may return though a peer has not issued its part."""
        if record.op == "barrier":
            return False
        if not record.numel_in and not record.numel_out:
            return True
        if record.op == "send":
            return self.buffers_sends
        return record.op != "recv" and record.op not in _NEED_EVERYONE


GLOO = Backend("gloo", "cpu")
NCCL = Backend(
    "nccl",
    "cuda",
    on_gpu=True,
    host_runs_ahead=True,
    connects_on_first_use=True,
    matches_tags=False,
    one_work_per_batch=True,
    buffers_sends=True,
    dropping_cancels=False,
    dumps_transfers=True,
    dumps_completion=True,
)
FAKE = replace(GLOO, name="fake", simulated=True)

_BY_NAME = {backend.name: backend for backend in (GLOO, NCCL, FAKE)}


def named(name: str) -> Backend:
    """Another vendor's library, such as XCCL in a dump, is taken to behave as NCCL does."""
    return _BY_NAME.get(name) or replace(NCCL, name=name)


def carrying(device: str | None) -> Backend:
    """The backend for tensors on a type of device. One group may have both."""
    return NCCL if device == NCCL.device else GLOO
