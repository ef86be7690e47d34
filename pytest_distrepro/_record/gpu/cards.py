"""Notes which GPU a rank uses for each communicator."""

from __future__ import annotations

import os
from typing import Any

import torch

from ..._model import backends
from ..._model.channel import EventWriter
from ..._model.records import CardUse, Collective, Meeting


class Cards:
    """Sends a `CardUse` the first time that a communicator is used on a GPU.

    The `wrong_device` rule compares these between ranks.
    """

    def __init__(self, events: EventWriter) -> None:
        self._events = events
        self._used: set[tuple[backends.Communicator, int]] = set()

    def note_call(self, record: Collective, index: int, card: int) -> None:
        """Note the GPU of a call's tensors. `index` is the place of its record."""
        if record.op != "barrier" or record.names_device:  # Otherwise torch guesses the card.
            self._note(backends.communicator(record), card, call=record, record=index)

    def note_group(self, name: str, meeting: Meeting, card: int) -> None:
        """Note the GPU that a group is bound to as it is made."""
        # Asking for the card would start torch.cuda, and a DeviceMesh then sets no device.
        if torch.cuda.is_initialized():
            self._note((name, None), card, meeting=meeting)

    def _note(self, communicator: backends.Communicator, card: int, **act: Any) -> None:
        if (communicator, card) in self._used or card >= torch.cuda.device_count():
            return
        self._used.add((communicator, card))
        local_rank = os.environ.get("LOCAL_RANK", "")
        own = int(local_rank) if local_rank.isdecimal() else None
        self._events.send(CardUse(*communicator, card, _identity(card), own, **act))


def _identity(card: int) -> str:
    """Return a name for a GPU that two ranks have in common only if NCCL would refuse them.

    NCCL lets ranks share a GPU if it is told to, or if they pose as different hosts.
    """
    uuid = torch.cuda.get_device_properties(card).uuid
    if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
        return f"{uuid} {os.getpid()}"
    host = os.environ.get("NCCL_HOSTID", "")
    return f"{uuid} {host}".strip()
