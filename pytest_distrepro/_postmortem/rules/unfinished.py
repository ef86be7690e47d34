"""Explains a dead job's call that never ended, though no rank is known to be absent from it.

The transport is blamed last. Before that, the evidence may show that the call was queued behind
another, that the group has members which left no trace, or that some ranks came too late.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..._analysis.analysis import Analysis
from ..._analysis.blame import minority
from ..._analysis.rules import transport_stall
from ..._analysis.rules.transport_stall import NeverFinished
from ..._analysis.sites import call_sites
from ..._analysis.standstill import Unfinished
from ..._model.findings import Caveat, Finding, Kind, Remark, Section, Topic
from ..._model.records import TRANSFERS, UNKNOWN_OP, Collective
from ..calls import longest_lag
from .wait_graph import with_doubts

# Hosts' clocks differ, so a rank is late only if it lags by minutes. The lag must also use up most
# of the timeout, because a rank that came any sooner found the others still waiting.
_LEAST_LAG_SECONDS = 120
_LEAST_SHARE_OF_TIMEOUT = 0.8


@dataclass(frozen=True, kw_only=True)
class QueuedBehind(Finding):
    """All members are in one call, but some are also stuck in a group whose others are not.

    A GPU works in order, so the call that lacks members can hold up the one that lacks none.
    """

    kind: Kind = Kind.MISSING_RANK
    waiting: tuple[int, ...]
    record: Collective  # The call that lacks members.
    queued: str  # The group whose call lacks none.


@dataclass(frozen=True, kw_only=True)
class UnlistedMembers(Finding):
    """Some of the group's members left no trace in it, and no dump says which ranks they are."""

    kind: Kind = Kind.MISSING_RANK
    listed: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class LeftBehind(Finding):
    """Some ranks are still in a collective, while the others have gone on to later ones."""

    kind: Kind = Kind.MISSING_RANK
    inside: tuple[int, ...]
    gone_on: tuple[int, ...]
    number: int


@dataclass(frozen=True, kw_only=True)
class LateArrival(Finding):
    """The log's timestamps say that some ranks came when the others had given up."""

    kind: Kind = Kind.STALL
    late: frozenset[int]
    early: frozenset[int]
    lag: float  # In seconds.


@dataclass(frozen=True, kw_only=True)
class StuckCollective(Finding):
    """Every rank that is known has joined a collective, and it did not end."""

    kind: Kind = Kind.TRANSPORT_STALL
    stall: NeverFinished
    surely_agreed: bool  # Every member's call is known, and they all match.
    elsewhere: tuple[int, ...]  # These ranks are stuck in other groups.


def find(analysis: Analysis) -> Iterator[Finding]:
    """Yield the explanations that fit, the best first."""
    stuck = analysis.standstill
    if not isinstance(stuck, Unfinished):
        return
    run = analysis.run
    surely_begun = run.evidence.shows_starts or not run.semantics.host_runs_ahead
    stall = replace(transport_stall.describe(analysis, stuck), surely_begun=surely_begun)
    if stuck.group is None or stuck.number is None:
        yield with_doubts(stall, run)  # It is a transfer.
        return

    call = _StuckCall(analysis, stuck, stuck.group, stuck.number, stall.sections)
    is_known = stuck.is_known_collective(analysis.ledger)
    yield from call.queued_behind()
    yield from call.unlisted_members()
    if is_known:
        yield from call.left_behind()
        yield from call.late_arrival()
    if stall.kind is Kind.BARRIER_DEADLOCK:
        yield stall
    elif is_known:
        yield call.transport_stall(stall)


@dataclass(frozen=True)
class _StuckCall:
    """The collective that did not end, with a method for each way to explain it."""

    analysis: Analysis
    stuck: Unfinished
    group: str
    number: int
    sections: tuple[Section, ...]  # Where the waiting ranks are.

    def queued_behind(self) -> Iterator[QueuedBehind]:
        run, ledger = self.analysis.run, self.analysis.ledger
        if run.evidence.source != "log" or run.unlisted(self.group):
            return
        calls = []
        for rank in ledger.members(self.group):
            for index in run.ranks[rank].waits_in:
                record = ledger.record(rank, index)
                if run.unlisted(record.group) and record.op not in (*TRANSFERS, UNKNOWN_OP):
                    calls.append((rank, index))
        if not calls:
            return

        first = ledger.record(*calls[0])
        waiting = [rank for rank, index in calls if ledger.record(rank, index).group == first.group]
        held_up = call_sites(ledger, ledger.slot(self.group, self.number).items())
        yield QueuedBehind(
            sections=(Section(call_sites(ledger, calls)), Section(held_up, topic=Topic.HELD_UP)),
            doubts=(Remark(Caveat.LOG_SHOWS_ONE_GROUP),),
            waiting=tuple(waiting),
            record=first,
            queued=self.group,
        )

    def unlisted_members(self) -> Iterator[UnlistedMembers]:
        run = self.analysis.run
        listed = self.analysis.ledger.members(self.group)
        others = sorted(set(range(len(run.ranks))).difference(listed))
        if run.evidence.source != "dump" or not run.unlisted(self.group) or not others:
            return
        idle = tuple(rank for rank in others if not run.ranks[rank].waits_in)
        idle_ranks_fill_group = len(listed) + len(idle) == run.size_of(self.group)
        yield UnlistedMembers(
            culprits=idle if idle_ranks_fill_group else (),
            sections=self.sections,
            doubts=(Remark(Caveat.DUMPS_LACK_MEMBERS, idle),),
            listed=listed,
        )

    def left_behind(self) -> Iterator[LeftBehind]:
        ledger = self.analysis.ledger
        members = ledger.members(self.group)
        # These ranks have issued the collective, and their evidence begins after it.
        gone_on = set(members).difference(ledger.slot(self.group, self.number))
        if not gone_on:
            return
        inside = set(self.stuck.inside)
        yield LeftBehind(
            culprits=minority({rank: rank in inside for rank in members}),
            sections=self.sections,
            doubts=self._doubts_about_agreement(),
            remarks=self._remarks_about_agreement(),
            inside=self.stuck.inside,
            gone_on=tuple(sorted(gone_on)),
            number=self.number,
        )

    def late_arrival(self) -> Iterator[LateArrival]:
        run = self.analysis.run
        began = {}
        for rank in self.stuck.inside:
            if (self.group, rank) in run.evidence.began:
                began[rank] = run.evidence.began[self.group, rank]
        if not run.evidence.timeout or not began:
            return

        first = min(began.values())
        least = max(_LEAST_LAG_SECONDS, _LEAST_SHARE_OF_TIMEOUT * run.evidence.timeout)
        most = longest_lag(run.evidence.timeout)
        late = frozenset(rank for rank in began if least <= began[rank] - first <= most)
        if late:
            yield LateArrival(
                culprits=minority({rank: rank in late for rank in began}) or tuple(sorted(late)),
                sections=self.sections,
                doubts=(Remark(Caveat.CLOCKS_MAY_DIFFER),),
                late=late,
                early=frozenset(began) - late,
                lag=min(began[rank] for rank in late) - first,
            )

    def transport_stall(self, stall: NeverFinished) -> StuckCollective:
        run, ledger = self.analysis.run, self.analysis.ledger
        doubts = self._doubts_about_agreement()
        remarks = self._remarks_about_agreement()
        surely_agreed = not doubts
        if self._may_be_ending():
            doubts = (*doubts, Remark(Caveat.DUMP_MAY_BE_EARLY))
            remarks = (Remark(Caveat.DUMPS_LACK_REDUCE_OP),)
        if self.number == 1 and run.semantics.connects_on_first_use:
            remarks = (Remark(Caveat.FIRST_OP_CONNECTS), *remarks)

        op = min(record.op for record in self.stuck.described(ledger).values())
        waiting = {log.rank for log in run.ranks if log.waits_in}
        return StuckCollective(
            sections=self.sections,
            doubts=doubts,
            remarks=remarks,
            stall=replace(stall, op=op),
            surely_agreed=surely_agreed,
            elsewhere=tuple(sorted(waiting.difference(ledger.members(self.group)))),
        )

    def _may_be_ending(self) -> bool:
        """Return whether some dumps have the call finished, and no log says that it timed out."""
        run = self.analysis.run
        if run.evidence.source != "dump" or run.evidence.timeout:
            return False
        slot = self.analysis.ledger.slot(self.group, self.number)
        unfinished = run.evidence.unfinished
        return any(index not in unfinished.get(rank, ()) for rank, index in slot.items())

    def _doubts_about_agreement(self) -> tuple[Remark, ...]:
        """Return the gaps in the evidence that could hide a mismatch or an absent rank."""
        ledger = self.analysis.ledger
        described = self.stuck.described(ledger)
        doubts = []
        unseen = tuple(rank for rank in ledger.members(self.group) if rank not in described)
        if unseen:
            doubts.append(Remark(Caveat.CALL_NOT_DESCRIBED, unseen, (self.number,)))
        if ledger.run.size_of(self.group) is None:
            doubts.append(Remark(Caveat.GROUP_SIZE_UNKNOWN))
        if any(record.op == "all_to_all" for record in described.values()):
            doubts.append(Remark(Caveat.SPLITS_UNKNOWN))
        return tuple(doubts)

    def _remarks_about_agreement(self) -> tuple[Remark, ...]:
        """Return what this kind of evidence never records."""
        run = self.analysis.run
        if run.evidence.source == "log":
            return (Remark(Caveat.LOG_LACKS_DTYPE),)
        if run.evidence.timeout:  # The job's log shows that it had hung.
            return (Remark(Caveat.DUMPS_LACK_REDUCE_OP),)
        return Remark(Caveat.DUMPS_LACK_REDUCE_OP), Remark(Caveat.DUMPS_MAY_BE_OF_A_RUNNING_JOB)
