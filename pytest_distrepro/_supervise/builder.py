"""Turns the bytes that ranks send into a growing `Run`.

This is the only place where an event becomes a field of a `RankLog`.
"""

from __future__ import annotations

import codecs
import re
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .._analysis.ledger import Ledger, LedgerMemory
from .._analysis.replicas import ReplicaLedger
from .._model import channel
from .._model.channel import MONITOR_FUNCTION, Chunk, EventReader, RankEvent
from .._model.records import CardUse, Caught, Collective, Group, Meeting, Race
from .._model.replicas import ReplicaSet, Snapshot
from .._model.run import GpuQueue, RankLog, Role, Run, Status, ThreadState
from .._record.stacks import split

# Takes a rank, "stdout" or "stderr", and one line without its end.
Echo = Callable[[int, str, str], None]

# A rank that sends only these is no nearer to its end.
_NO_PROGRESS = (channel.StateReply, ReplicaSet, Snapshot)
_KEPT_OUTPUT = 1_000_000  # Characters, from the end of each stream.
_LONGEST_LINE = 100_000
_DUMPED_THREAD = re.compile(r"^(Current thread|Thread) 0x.*\n((?:  .*\n?)*)", re.MULTILINE)
_DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


@dataclass
class BuilderMemory:
    """What a builder has learned that is not in its run. `distrepro watch` saves it."""

    replicas: ReplicaLedger
    ledger: LedgerMemory = field(default_factory=LedgerMemory)
    dumps: dict[int, str] = field(default_factory=dict)  # faulthandler's text, by rank.


class RunBuilder:
    """Applies each rank's events to its log, and keeps the ledger of the run up to date.

    It also keeps the events that are for someone else: the ranks' sides of assertions, which the
    supervisor answers, and their notes to whoever launched them.
    """

    def __init__(self, run: Run, echo: Echo, memory: BuilderMemory | None = None) -> None:
        self.run = run
        self.memory = memory or BuilderMemory(ReplicaLedger(run))
        self.ledger = Ledger(run, self.memory.ledger)
        self.notes: list[list[channel.Note]] = [[] for _ in run.ranks]
        self.compared: list[deque[list[Collective]]] = [deque() for _ in run.ranks]
        # By the name of the meeting, and then by rank.
        self.asserted: dict[str, dict[int, channel.Asserted]] = defaultdict(dict)
        self.unanswered: set[int] = set()  # The ranks that owe a `StateReply`.

        shared: dict[Any, Any] = {}
        self._readers = [EventReader(shared) for _ in run.ranks]
        self._output = _OutputKeeper(echo)

    def take(self, chunks: list[Chunk]) -> bool:
        """Take in new bytes, and return whether any rank has made progress.

        Printing is no progress, since a loop that polls for ever may print.
        """
        has_progressed = has_withdrawn = False
        for rank, stream, data in chunks:
            log = self.run.ranks[rank]
            if stream == "events":
                for event in self._readers[rank].feed(data):
                    if type(event) is Collective:  # Nearly all are, so these go first.
                        log.records.append(event)
                        has_progressed = True
                        continue
                    self._apply(log, event)
                    _wake_from_withdrawn_calls(log)
                    has_withdrawn |= type(event) is channel.Withdrawn
                    has_progressed |= type(event) not in _NO_PROGRESS
            elif stream == "faults":
                dumps = self.memory.dumps
                dumps[rank] = dumps.get(rank, "") + data.decode(errors="replace")
            elif stream == "exit":
                self._note_exit(log, int(data))
                has_progressed = True
            else:
                self._output.take(log, stream, data)

        if has_withdrawn:  # A ledger only grows, so it is made anew.
            self.memory.ledger.clear_what_records_show()
            self.ledger = Ledger(self.run, self.memory.ledger)
        elif has_progressed:
            self.ledger.update()
        return has_progressed

    def flush(self) -> None:
        """Echo the last line of each stream that did not end with a newline."""
        self._output.flush()

    def _apply(self, log: RankLog, event: RankEvent) -> None:
        match event:
            case Group():
                self.run.groups.setdefault(event.name, event)
            case ReplicaSet():
                self.memory.replicas.declare(event)
            case Snapshot():
                self.memory.replicas.add(log.rank, event)
            case channel.Compared(records):
                self.compared[log.rank].append(records)
            case channel.Asserted(meeting):
                self.asserted[meeting.name][log.rank] = event
            case channel.Note():
                self.notes[log.rank].append(event)
            case channel.StateReply():
                log.threads = event.threads
                log.still = event.still
                log.queue = event.queue
                log.provides = event.provides
                log.private_store = event.private_store
                self.unanswered.discard(log.rank)
            case _:
                _apply_to_calls(log, event)
                _apply_to_life(log, event)
                _apply_to_evidence(log, event)

    def _note_exit(self, log: RankLog, code: int) -> None:
        log.status = Status.DEAD
        log.exit_code = code
        log.threads = ()
        log.queue = GpuQueue()
        log.provides = ()
        self.unanswered.discard(log.rank)
        # If the signal struck a thread of the backend's, the main one has the user's line.
        stacks = [thread.stack for thread in self.dumped_threads(log.rank) if thread.stack]
        if stacks and not log.exit_stack:
            log.exit_stack = stacks[0]

    def dumped_threads(self, rank: int) -> tuple[ThreadState, ...]:
        """Return a rank's threads from faulthandler's text, without our own monitor.

        The thread that took the signal comes first, and then the main thread.
        """
        signalled, others = [], []
        for kind, text in reversed(_DUMPED_THREAD.findall(self.memory.dumps.get(rank, ""))):
            places = [(file, int(line), name) for file, line, name in _DUMPED_FRAME.findall(text)]
            if any(name == MONITOR_FUNCTION for _, _, name in places):
                continue
            thread = ThreadState("unnamed", Role.ACTIVE, *split(reversed(places)))
            if kind == "Current thread":
                signalled.append(thread)
            else:
                others.append(thread)
        return (*signalled, *others)


def _apply_to_calls(log: RankLog, event: RankEvent) -> None:
    """Apply an event if it is about the rank's calls and what became of them."""
    match event:
        case Meeting():
            log.meetings.append(event)
        case CardUse():
            log.cards.append(event)
        case channel.Withdrawn():
            log.records.pop()
        case channel.Answered(record, source):
            log.sources[record] = source
        case channel.Dropped(record):
            log.dropped.add(record)
        case channel.Abandoned(records):
            log.abandoned.update(records)
        case channel.Destroyed(group, stack):
            log.destroyed.setdefault(group, stack)
            log.threads = ()  # It has moved since it was last looked at.
            log.still = False
        case channel.Injected(fault, kills):
            log.injected.append(fault)
            log.killed_on_purpose |= kills
        case channel.Held(record):
            log.held = record


def _apply_to_life(log: RankLog, event: RankEvent) -> None:
    """Apply an event if it is about how the rank, or its recording, starts and ends."""
    match event:
        case channel.Started(environment):
            _set_status(log, Status.RUNNING)
            log.environment = environment
        case channel.Finished():
            _set_status(log, Status.FINISHED)
        case channel.Failed(failure):
            log.failure = failure
        case channel.ExceptionPending(failure):
            log.pending_exception = failure
        case Caught():
            log.caught.append(event)
        case channel.Exiting(stack):
            log.exit_stack = stack
        case channel.RecordingStopped(reason):
            log.unrecorded = reason
        case channel.StreamsUnseen(reason):
            log.streams_unseen = reason
        case channel.ChildrenUnrecorded():
            log.unrecorded_children = True


def _apply_to_evidence(log: RankLog, event: RankEvent) -> None:
    """Apply an event if it is evidence that is collected for the report."""
    match event:
        case Race():
            log.race = event
        case channel.EnvironmentRead(environment):
            log.environment = environment
        case channel.FilesCollected(files):
            log.files = files
        case channel.ThreadsSeen(threads):
            log.threads = threads
        case channel.StepsCounted(steps):
            log.steps = steps
        case channel.PeakMeasured(size):
            log.peak_gpu_bytes = size
        case channel.AssertionSkipped(stack):
            log.skipped_assertion = stack
        case channel.GradientsMissing(parameters, ddp):
            log.unused_parameters = parameters
            log.ddp = ddp
        case channel.WaitsListed():
            log.unwaited = event.unwaited
            log.waited_at = event.waited_at
            log.written_early = set(event.written_early)
            log.synced = event.synced
        case channel.GpuBacklog():
            log.unfinished = event.unfinished
            log.unstarted = event.unstarted
            log.starts_unknown = event.starts_unknown


def _set_status(log: RankLog, status: Status) -> None:
    """Set a rank's status. What the last look showed of it is then out of date."""
    log.status = status
    log.threads = ()
    log.still = False
    log.queue = GpuQueue()


def _wake_from_withdrawn_calls(log: RankLog) -> None:
    """Take a rank's threads to be running, if one was seen in a call that has been withdrawn.

    The backend may refuse a call a moment after a look has seen a thread inside it. The two events
    can then arrive in either order.
    """
    if any(index >= len(log.records) for index in log.waits_in):
        log.threads = tuple(ThreadState(each.name, Role.ACTIVE, each.stack) for each in log.threads)
        log.still = False


class _OutputKeeper:
    """Keeps the end of each rank's stdout and stderr in its log, and echoes them line by line."""

    def __init__(self, echo: Echo) -> None:
        self._echo = echo
        # Both are by rank and stream. A chunk may end within a character, or within a line.
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders: dict[tuple[int, str], Any] = defaultdict(lambda: decoder("replace"))
        self._partial_lines: dict[tuple[int, str], str] = defaultdict(str)

    def take(self, log: RankLog, stream: str, data: bytes) -> None:
        text = self._decoders[log.rank, stream].decode(data)
        if stream == "stdout":
            log.stdout = (log.stdout + text)[-_KEPT_OUTPUT:]
        else:
            log.stderr = (log.stderr + text)[-_KEPT_OUTPUT:]

        *lines, rest = (self._partial_lines[log.rank, stream] + text).split("\n")
        if len(rest) > _LONGEST_LINE:
            lines.append(rest)
            rest = ""
        self._partial_lines[log.rank, stream] = rest
        for line in lines:
            self._echo(log.rank, stream, line)

    def flush(self) -> None:
        for (rank, stream), rest in self._partial_lines.items():
            if rest:
                self._echo(rank, stream, rest)
