"""What every rule is given."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from .._model.findings import Caveat, Remark, Section
from .._model.records import TRANSFERS, Collective
from .._model.run import Status
from .ledger import Ledger
from .standstill import Standstill, follow
from .waits import Waits, current_waits


class Case:
    """A run as it stands now, with its records paired and its waits followed."""

    def __init__(self, ledger: Ledger, among: set[int] | None = None) -> None:
        """With `among`, only the waits for those ranks count."""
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

    def doubts_about(self, sections: Iterable[Section]) -> tuple[Remark, ...]:
        """What logs or dumps leave open about a finding that rests on all of these sites."""
        run = self.run
        sites = [site for section in sections for site in section.sites]
        ranks = {site.rank for site in sites}
        doubts = []
        if unheard := [rank for rank in ranks if run.ranks[rank].status is Status.UNHEARD]:
            doubts.append(Remark(Caveat.SILENT_RANKS, tuple(sorted(unheard))))
        ops = {site.act.op for site in sites if isinstance(site.act, Collective)}
        if run.evidence.source == "dump" and ops & TRANSFERS and ranks - run.evidence.whole:
            doubts.append(Remark(Caveat.DUMPS_WRAPPED))
        if run.evidence.source == "log":
            doubts.append(Remark(Caveat.LOG_SHOWS_ONE_GROUP))
        return tuple(doubts)
