"""Takes snapshots of sets of parameters, and sends each once its device has produced it."""

from __future__ import annotations

import time
import zlib
from collections import deque
from typing import NamedTuple

import torch

from ..._model.channel import EventWriter
from ..._model.replicas import DIGEST_SIZE, THE_END, UNREAD, Overflow, Snapshot, Standing
from ..._torch_private import replicas as private
from .declarations import Named
from .digests import Digests, sample_of
from .finite import FiniteCheck, ReductionLog
from .model import Model, ParameterForm, ParameterSet

_MOST_UNSENT = 256  # Snapshots that a GPU has yet to finish.
_MISSING = torch.empty(0, device="meta")  # Stands for a parameter that is gone.
# What a device raises that is out of memory, or that the program has broken.
_DEVICE_ERRORS = (RuntimeError, MemoryError)


class _Unsent(NamedTuple):
    model: Model
    of: ParameterSet
    snapshot: Snapshot  # Less all that the device has yet to tell.
    digests: Digests
    finite: FiniteCheck
    reductions: int


class SnapshotSender:
    """Starts snapshots on their devices, and sends them in order as they become ready.

    Reading a digest from a GPU at once would sync it, which could hide the program's bug. So a
    snapshot waits in a queue until its results have arrived. While the queue is full, only the
    snapshots of a model's end are taken.
    """

    def __init__(self, events: EventWriter, reductions: ReductionLog) -> None:
        self._events, self._reductions = events, reductions
        self._unsent: deque[_Unsent] = deque()
        self._is_sending = False

    def take(
        self,
        model: Model,
        of: ParameterSet,
        parameters: dict[ParameterForm, Named],
        facts: Snapshot,
    ) -> None:
        """Start a snapshot. If the device cannot make it, the program goes on without."""
        if len(self._unsent) >= _MOST_UNSENT and facts.moment != THE_END:
            return
        found = [parameters.get(form) for form in of.forms]
        present = [named for named in found if named]
        versions = sum(private.writes_to(named.parameter) for named in present)
        facts = facts._replace(replica_set=of.replica_set.key, writes=versions - of.versions)
        trained = {named.name: named.data for named in present if named.parameter.requires_grad}
        try:
            gradients = sample_of(_gradients(present) if facts.moment.after_step else [])
            digests = Digests([*(named.data if named else _MISSING for named in found), gradients])
            finite = FiniteCheck(trained if of.last_finite else {})
        except _DEVICE_ERRORS as error:
            if facts.moment == THE_END:
                self.send_problem(of, facts, str(error).partition("\n")[0])
            return
        of.versions = versions
        of.snapshots += 1
        self._unsent.append(_Unsent(model, of, facts, digests, finite, self._reductions.count))

    def send_problem(self, of: ParameterSet, facts: Snapshot, problem: str) -> None:
        """Say why a set has no digests at its end."""
        self._send(of, facts._replace(replica_set=of.replica_set.key, problem=problem))

    def send_ready(self) -> bool:
        """Send the snapshots that are ready, and return whether none is left."""
        if self._is_sending:  # A finalizer has interrupted this very method.
            return False
        self._is_sending = True
        try:
            while self._unsent and _is_ready(self._unsent[0]):
                self._complete(self._unsent.popleft())
        except _DEVICE_ERRORS:
            self._unsent.clear()
        finally:
            self._is_sending = False
        return not self._unsent

    def send_all(self, deadline: float) -> None:
        """Wait for the devices until `deadline` at most, as one may hang."""
        while not self.send_ready() and time.monotonic() < deadline:
            time.sleep(0.001)

    def _complete(self, unsent: _Unsent) -> None:
        data = unsent.digests.read()
        digests, gradients = data[:-DIGEST_SIZE], data[-DIGEST_SIZE:]
        if unsent.of.replica_set.standing is Standing.UNSHARED:  # It only has to show a change.
            digests = zlib.crc32(digests).to_bytes(DIGEST_SIZE) if any(digests) else UNREAD
        overflow = self._overflow(unsent)
        snapshot = unsent.snapshot._replace(digests=digests, gradients=gradients, overflow=overflow)
        self._send(unsent.of, snapshot)

    def _send(self, of: ParameterSet, snapshot: Snapshot) -> None:
        """Send a snapshot, after its replica set if it is the first.

        A stack that is the same as in the set's previous snapshot is left out.
        """
        stack = snapshot.stack
        if of.sent_stack is None:
            self._events.send(of.replica_set)
        elif stack == of.sent_stack:
            snapshot = snapshot._replace(stack=None)
        of.sent_stack = stack
        self._events.send(snapshot)

    def _overflow(self, unsent: _Unsent) -> Overflow | None:
        """Return where values stopped being finite, if this is the first snapshot to show it."""
        of, snapshot = unsent.of, unsent.snapshot
        not_finite = unsent.finite.read()
        if of.sent_stack is None:  # It is the set's first.
            of.began_not_finite = frozenset(not_finite)
        if of.last_finite is None:
            return None
        step, reductions = of.last_finite
        overflowed = [name for name in not_finite if name not in of.began_not_finite]
        if not overflowed:
            if snapshot.moment.after_step:
                of.last_finite = snapshot.step, unsent.reductions
            return None
        of.last_finite = None
        first = self._reductions.first_not_finite(reductions, unsent.reductions)
        if first is None:
            return Overflow(overflowed[0], step, None)
        return Overflow(overflowed[0], step, _place_of(first, unsent.model))


def _place_of(reduction: int, model: Model) -> tuple[int, int] | None:
    """Return the step that a reduction was for, and how many came before it in that step."""
    start = model.began_at.reductions
    for step, end in list(model.marks):
        if start <= reduction < end:
            return step, reduction - start
        start = end
    return None


def _is_ready(unsent: _Unsent) -> bool:
    return unsent.digests.are_ready() and unsent.finite.is_ready()


def _gradients(parameters: list[Named]) -> list[torch.Tensor]:
    """Return their gradients, less those that are still partial sums and so rightly differ."""
    gradients = []
    for _, parameter, _, _ in parameters:
        if not parameter.is_leaf or parameter.grad is None:
            continue
        if getattr(parameter.grad, "placements", ()) == getattr(parameter, "placements", ()):
            gradients.append(private.local(parameter.grad))
    return gradients
