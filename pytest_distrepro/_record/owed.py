"""Keeps track of the asynchronous calls that the program has not waited for yet."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .._model.records import Collective
from .inputs import InputVersions

_MOST_WAITS = 100_000  # Past this many, a program is no longer followed, so memory stays flat.


class OwedWaits:
    """The waits that the program's own code owes, and what happened before it paid each."""

    def __init__(self, records: Sequence[Collective], synced: Callable[[], int]) -> None:
        """`synced` returns the index before which a sync of the device has ended every call."""
        self.ops: dict[int, str] = {}  # The op of each call that is still owed a wait.
        # How many records there were at each wait. NCCL's behaviour is predicted from this.
        self.waited_at: dict[int, int] = {}
        self.written_early: set[int] = set()  # The calls whose input changed before their wait.
        self._records = records
        self._synced = synced
        self._inputs = InputVersions()
        self._outlived: set[int] = set()  # The calls whose handles lived through a later call.

    def owe(self, index: int, record: Collective) -> None:
        if len(self.ops) < _MOST_WAITS:
            self.ops[index] = record.op

    def follow_input(self, index: int, record: Collective, arguments: Sequence[Any]) -> None:
        self._inputs.note(index, record, arguments)

    def note_wait(self, index: int) -> None:
        """Note that the program calls `wait()` for a call."""
        if self.settle(index) and len(self.waited_at) < _MOST_WAITS:
            self.waited_at[index] = len(self._records)

    def settle(self, index: int) -> bool:
        """Note that a call needs no further wait. Return whether one was still owed."""
        if self.ops.pop(index, None) is None:
            return False
        if self._inputs.was_written(index) and not self._may_have_ended(index):
            self.written_early.add(index)
        return True

    def _may_have_ended(self, index: int) -> bool:
        """Return whether the program has waited for a later call, or for the whole device."""
        for later in range(index + 1, len(self._records)):
            if later not in self.ops:
                return True
        return index < self._synced()

    def note_dropped(self, index: int) -> None:
        """Note that the program has dropped the handle of a call that is still owed a wait."""
        if index < len(self._records) - 1:
            self._outlived.add(index)

    def never_waited(self, held: Iterable[int]) -> set[int]:
        """Return the indices of the calls that nobody waited for. `held` have live handles.

        A send is excused if its handle was still alive at a later call, such as a barrier, because
        the send may have finished by then.
        """
        latest = len(self._records) - 1
        outlived = set(self._outlived)
        outlived.update(index for index in held if index < latest)

        unwaited = set()
        for index, op in list(self.ops.items()):
            if op != "send" or index not in outlived:
                unwaited.add(index)
        return unwaited
