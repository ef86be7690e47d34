"""Chooses what a replay reissues: as little as still gives the recorded verdict.

Calls are dropped together with their counterparts, so what remains pairs up as before. A choice is
judged by diagnosing the run that it would make, with the same rules as any other run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from typing import Literal, NamedTuple

from ..._analysis.diagnosis import diagnose
from ..._analysis.ledger import Ledger
from ..._analysis.waits import wait_for_record
from ..._model.errors import InputError
from ..._model.findings import MISMATCHES, STALLS, Finding, Kind
from ..._model.records import LETTERS, TRANSFERS, Collective, Frame, Meeting, Splits
from ..._model.run import Ending, Failure, RankLog, Role, Run, Status, ThreadState
from ..._report.phrases import group_text
from ..._report.timeline import RecordId, Timeline, calls_at

# The lead-up is the steps before the fault. These lengths are tried in turn. Blame can rest on the
# lead-up, since a size is odd only beside usual ones.
_LEAD_UPS = (0, 1, 2, 4, 8, 16, 32, 64)
# Where the calls agree the schedule is not the cause, so nothing says which of them matter.
_UNEXPLAINED_LEAD_UP = 2000

Handle = Literal["none", "waited", "kept", "dropped"]


class Action(NamedTuple):
    """A call to reissue, and what becomes of its handle.

    A blocking call has the handle "none". The script waits later for a handle that is "waited",
    holds one that is "kept" without ever waiting, and frees one that is "dropped" at once.
    """

    step: int
    record: Collective
    handle: Handle


@dataclass
class Schedule:
    """All that a replay does, and what had to be made up or left out."""

    run: Run
    actions: list[list[Action]]  # By rank.
    # Each rank's `new_group` calls, if the ranks disagree on them. Otherwise this is empty, and all
    # ranks create the groups that are used.
    creations: list[list[Meeting]] = field(default_factory=list)
    stalled: tuple[int, ...] = ()
    destroyers: tuple[int, ...] = ()  # These destroy their groups while a transfer is pending.
    exit_codes: dict[int, int] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)
    borrowed: set[int] = field(default_factory=set)  # Ranks that were given a peer's call.
    recorded: int = 0  # How many of the actions are calls of the recording.
    left_out: set[int] = field(default_factory=set)  # Ranks whose stuck call cannot be reissued.
    expected: Finding | None = None  # What the script will be found to do.

    def has_handle(self, handle: Handle) -> bool:
        """Return whether any rank has an action whose handle is treated in this way."""
        return any(action.handle == handle for action in chain.from_iterable(self.actions))


def blame(finding: Finding | None) -> dict[str, object] | None:
    """Return the part of a finding that a replay must keep: its kind and its culprits."""
    if finding is None:
        return None
    return {"kind": finding.kind, "culprits": finding.culprits}


def schedule_of(run: Run, finding: Finding | None, *, whole: bool = False) -> Schedule:
    """Return the shortest schedule that is blamed as the run was, or with `whole` every call.

    If no lead-up gives the same blame, the schedule without one is returned. Its `expected` then
    differs from `finding`, which is how the caller knows to warn the user.
    """
    chooser = _Chooser(Timeline(run), finding)
    if whole or finding is None:
        return chooser.schedule(chooser.timeline.length)
    if finding.kind in (Kind.TRANSPORT_STALL, Kind.BARRIER_DEADLOCK, Kind.UNIT_IMBALANCE):
        return chooser.schedule(_UNEXPLAINED_LEAD_UP)
    least = chooser.schedule(None)
    if blame(least.expected) == blame(finding):
        return least
    for lead_up in _LEAD_UPS:
        longer = chooser.schedule(lead_up)
        if blame(longer.expected) == blame(finding):
            return longer
    return least


class _Chooser:
    """Makes schedules of one run, with a shorter or longer lead-up.

    A call is a rank and an index into its records. The *needed* calls are those that the finding
    names.
    """

    def __init__(self, timeline: Timeline, finding: Finding | None) -> None:
        self.timeline = timeline
        self._ledger = timeline.ledger
        self._run = timeline.run
        self._finding = finding
        self._kind = finding.kind if finding else None
        self._needed = _needed_calls(self._run, finding)
        # NCCL's host runs ahead, so a dump lists calls that the cycle kept from starting.
        self._last: dict[int, int] = {}  # For each rank, the index at which its calls are cut off.
        if finding and finding.cycle and self._run.is_partial:
            self._last = dict(self._needed)
        self._stuck: list[RecordId] = []
        if finding and self._run.is_partial:
            self._stuck = _awaited_calls(self._run)
            obstacles = {call: _obstacle(self._run, call) for call in self._stuck}
            for call in self._needed:
                if why := obstacles.get(call):
                    raise InputError(f"too little evidence for a faithful replay: {why}")
            self._needed += [call for call in self._stuck if not obstacles[call]]

    def schedule(self, lead_up: int | None) -> Schedule:
        """Schedule the needed calls and, unless `lead_up` is None, that many steps before them."""
        run = self._run
        schedule = Schedule(run, [[] for _ in run.ranks])
        chosen: dict[RecordId, Collective] = {}
        for call in self._needed:
            if call not in chosen:
                chosen |= self._with_counterparts(call)
        borrowed = self._borrow(chosen)
        if lead_up is not None:
            steps = list(map(self.timeline.step, self._needed)) or [self.timeline.length]
            chosen = self._matched(range(min(steps) - lead_up, max(steps) + 1)) | chosen
        kept = {call: record for call, record in chosen.items() if _can_be_reissued(record)}
        schedule.recorded = len(kept)
        for call, record in kept.items():
            schedule.actions[call[0]].append(self._action(call, record))
        for rank, action in borrowed:
            schedule.actions[rank].append(action)
            schedule.borrowed.add(rank)
        schedule.left_out = {rank for rank, _ in self._stuck - kept.keys()} - schedule.borrowed
        if lead_up is None:
            _drop_handles_first(schedule)
        for actions in schedule.actions:
            actions.sort(key=lambda action: action.step)
        self._add_endings(schedule)
        schedule.expected = next(iter(diagnose(_foreseen(schedule))), None)
        return schedule

    def _with_counterparts(self, call: RecordId) -> dict[RecordId, Collective]:
        """Return a call together with the calls that it was paired with on other ranks."""
        ledger = self._ledger
        record = ledger.record(*call)
        calls: Iterable[RecordId]
        if not self._run.groups[record.group].paired:
            return {}
        if record.op in TRANSFERS:
            calls = filter(None, [call, ledger.counterpart(*call)])
        else:
            calls = ledger.slot(record.group, ledger.number(*call)).items()
        records = {}
        for rank, index in calls:
            if index <= self._last.get(rank, index):
                records[rank, index] = ledger.record(rank, index)
        if record.op == "all_to_all":
            return _evened(records)
        return records

    def _matched(self, span: range) -> dict[RecordId, Collective]:
        """Return the calls in a span of steps whose counterparts are all known."""
        matched: dict[RecordId, Collective] = {}
        seen: set[RecordId] = set()
        for log in self._run.ranks:
            for index in self.timeline.indices(log.rank, span):
                if (call := (log.rank, index)) in seen:
                    continue
                record = log.records[index]
                parts = self._with_counterparts(call)
                seen.update(parts)
                size = 2 if record.op in TRANSFERS else len(self._ledger.members(record.group))
                if len(parts) == size and all(map(_can_be_reissued, parts.values())):
                    matched |= parts
        return matched

    def _borrow(self, chosen: dict[RecordId, Collective]) -> list[tuple[int, Action]]:
        """Give a rank that joined a call, with no record of how, the call that most others made."""
        if self._kind in MISMATCHES or not self._run.is_partial:
            return []
        slots: dict[tuple[str, int], dict[RecordId, Collective]] = {}
        for call, record in chosen.items():
            if record.op not in TRANSFERS and _can_be_reissued(record):
                slots.setdefault((record.group, self._ledger.number(*call)), {})[call] = record
        borrowed = []
        for (group, number), known in slots.items():
            usual = Counter(known.values()).most_common(1)[0][0]
            action = Action(self.timeline.step(next(iter(known))), usual, "none")
            for rank in set(self._ledger.members(group)) - {rank for rank, _ in known}:
                joined = self._ledger.issued(group, rank) >= number and rank not in self._last
                # A rank that is stuck in another call has no time to make this one.
                if joined or (self._kind in STALLS and not self._run.ranks[rank].waits_in):
                    borrowed.append((rank, action))
        return borrowed

    def _action(self, call: RecordId, record: Collective) -> Action:
        """Decide what becomes of the handle, and name the peer of a receive from any rank."""
        log = self._run.ranks[call[0]]
        index = call[1]
        handle: Handle = "none"
        if record.asynchronous or record.batched:
            handle = "waited"
        # Every handle dies in the end, so only the finding says that one died too soon.
        if index in log.dropped and self._kind is Kind.P2P_DEADLOCK and call in self._needed:
            handle = "dropped"
        elif index in log.unwaited and self._run.ending is Ending.FINISHED:
            handle = "kept"
        if record.op == "recv" and index in log.sources:
            record = replace(record, peer=log.sources[index])
        elif record.op == "recv" and record.peer is None and self._kind is Kind.P2P_MISMATCH:
            # The backend aborted a receive from any rank, before it could say whose send it took.
            senders = [rank for rank, _ in self._needed if rank != log.rank]
            if senders and call in self._needed:
                record = replace(record, peer=senders[0])
        return Action(self.timeline.step(call), record, handle)

    def _add_endings(self, schedule: Schedule) -> None:
        """Add what the ranks did besides communicating, if that is the fault."""
        if self._finding is None:
            return
        logs = self._run.ranks
        at_fault = self._finding.culprits or range(len(logs))
        if self._kind is Kind.GROUP_CREATION:
            for log in logs:
                creations = [meeting for meeting in log.meetings if meeting.call == "new_group"]
                schedule.creations.append(creations)
        elif self._kind is Kind.STALL and not self._run.is_partial:
            schedule.stalled = tuple(log.rank for log in logs if _is_late(log))
        elif self._kind is Kind.P2P_HANG_AFTER_ABORT:
            schedule.destroyers = self._finding.culprits
        elif self._kind is Kind.RANK_CRASH:
            schedule.exit_codes = {rank: logs[rank].exit_code or 0 for rank in at_fault}
        elif self._kind is Kind.RANK_ERROR:
            for rank in at_fault:
                if failure := logs[rank].failure:
                    schedule.failures[rank] = failure


def _needed_calls(run: Run, finding: Finding | None) -> list[RecordId]:
    """Return the calls that a finding names.

    Those of its first section are enough, if it has any. A stall may name no call at all, and then
    the calls that the ranks wait in are taken.
    """
    if finding is None:
        return []
    for sections in (finding.sections[:1], finding.sections):
        if calls := calls_at(site for section in sections for site in section.sites):
            return calls
    if finding.kind in STALLS:
        return _awaited_calls(run)
    return []


def _awaited_calls(run: Run) -> list[RecordId]:
    return [(log.rank, index) for log in run.ranks for index in log.waits_in]


def _obstacle(run: Run, call: RecordId) -> str | None:
    """Return why a stuck call cannot be reissued as it was made, or None if it can."""
    record = run.ranks[call[0]].records[call[1]]
    stuck = f"rank {call[0]} is stuck in"
    if run.lacks_peer(record):
        return f"{stuck} a transfer whose peer the {run.evidence.source} does not name"
    if run.unlisted(record.group) and run.groups[record.group].is_default:
        return "nothing shows the job's size: give it with --ranks"
    if run.unlisted(record.group):
        group = group_text(run, record.group)
        return f"{stuck} {group}, whose other members the {run.evidence.source} does not name"
    return None


def _drop_handles_first(schedule: Schedule) -> None:
    """Move the transfers whose handles are dropped to the start, and put a barrier after them.

    Otherwise a transfer whose other half is already waiting could finish before its handle is
    freed.
    """
    if not schedule.has_handle("dropped"):
        return
    everyone = next(name for name, group in schedule.run.groups.items() if group.is_default)
    for actions in schedule.actions:
        for index in _handled(actions, "dropped"):
            actions[index] = actions[index]._replace(step=-2)
        actions.append(Action(-1, Collective("barrier", everyone), "none"))


def _is_late(log: RankLog) -> bool:
    return not log.over and all(thread.role is not Role.WAITING for thread in log.threads)


def _can_be_reissued(record: Collective) -> bool:
    if record.op in TRANSFERS and record.peer is None:
        # Only a full record has a device. There, no peer means a receive from any rank.
        return record.op == "recv" and record.device is not None
    return record.op in LETTERS


def _evened(records: dict[RecordId, Collective]) -> dict[RecordId, Collective]:
    """Give an all-to-all without splits one size, as the ranks' own totals would conflict."""
    if any(record.splits != Splits((), ()) for record in records.values()):
        return records
    most = max(record.numel_in or 0 for record in records.values())
    return {call: replace(record, numel_in=most) for call, record in records.items()}


def _foreseen(schedule: Schedule) -> Run:
    """Return the run that the script would make, for the rules to diagnose.

    No process is started. Each rank is taken to issue all its calls, and then to block in the
    first that lacks a peer. A rank that does not block ends as the schedule says.
    """
    reissued = cache(_as_reissued)

    def record_of(action: Action) -> Collective:
        # Only the blame for a transfer depends on its line, so other records can be shared.
        if action.record.op in TRANSFERS:
            return reissued(action)
        return reissued(action._replace(step=0))

    logs = []
    for rank, actions in enumerate(schedule.actions):
        log = RankLog(rank, Status.FINISHED, records=list(map(record_of, actions)))
        log.dropped = set(_handled(actions, "dropped"))
        log.unwaited = log.dropped | set(_handled(actions, "kept"))
        log.meetings = schedule.creations[rank] if schedule.creations else []
        logs.append(log)
    run = Run(logs, schedule.run.groups)
    ledger = Ledger(run)
    for log in logs:
        if thread := _blocked_thread(ledger, log):
            log.status = Status.RUNNING
            log.threads = (thread,)
            log.still = True
            run.ending = Ending.STOPPED
        elif log.rank in schedule.exit_codes:
            log.status = Status.DEAD
            log.exit_code = schedule.exit_codes[log.rank]
        elif log.rank in schedule.failures:
            log.failure = Failure("RuntimeError", "")
    for rank in schedule.destroyers:
        logs[rank].destroyed = dict.fromkeys(run.groups, ())
    for rank in schedule.stalled:
        logs[rank].status = Status.RUNNING
        run.ending = Ending.TIMEOUT
    return run


def _handled(actions: Sequence[Action], handle: Handle) -> Iterator[int]:
    return (index for index, action in enumerate(actions) if action.handle == handle)


def _as_reissued(action: Action) -> Collective:
    """Return the record that the script's call would make.

    It lacks what only the user's program knew. Calls that shared a line and a step still share one.
    """
    record = action.record
    return Collective(
        record.op,
        record.group,
        record.numel_in,
        record.numel_out,
        record.dtype,
        stack=(*record.stack[-2:], Frame("replay", action.step)),
        reduce_op=record.reduce_op,
        root=record.root,
        peer=record.peer,
        tag=record.tag,
        splits=record.splits,
        asynchronous=action.handle != "none",
        batched=record.batched,
    )


def _blocked_thread(ledger: Ledger, log: RankLog) -> ThreadState | None:
    """Return the wait that a rank's script would never get past, if there is one."""
    for number, meeting in enumerate(log.meetings):
        if log.rank in meeting.ranks and ledger.absent_from(meeting):
            return ThreadState("MainThread", Role.WAITING, meeting=number)
    # The script waits for its handles last.
    for index in sorted(range(len(log.records)), key=lambda i: log.records[i].asynchronous):
        if index not in log.unwaited and wait_for_record(ledger, log.rank, index).absent:
            return ThreadState("MainThread", Role.WAITING, records=(index,))
    return None
