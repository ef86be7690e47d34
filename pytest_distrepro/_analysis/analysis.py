"""Holds what every rule is given."""

from __future__ import annotations

from functools import cached_property

from .ledger import Ledger
from .standstill import Standstill, follow
from .waits import Waits, current_waits


class Analysis:
    """A run as it stands now, with its records paired and its waits followed.

    `run` has the records, `ledger` says how they pair up, `waits` says which ranks each rank waits
    for, and `standstill` where those waits end. The last two are worked out on first use.
    """

    def __init__(self, ledger: Ledger, among: set[int] | None = None) -> None:
        """If `among` is given, only the waits for those ranks count."""
        self.ledger, self.run = ledger, ledger.run
        self._among = among

    @cached_property
    def waits(self) -> Waits:
        if self.run.evidence.anonymous:
            return {}
        waits = current_waits(self.ledger)
        if self._among is None:
            return waits
        return {rank: wait for rank, wait in waits.items() if wait.absent <= self._among}

    @cached_property
    def standstill(self) -> Standstill | None:
        return follow(self.ledger, self.waits)
