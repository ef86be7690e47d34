"""Turns the bytes that ranks send into a growing `Run`."""

from __future__ import annotations

import codecs
import re
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .._analysis.ledger import Ledger, LedgerMemory
from .._analysis.replicas import ReplicaLedger
from .._model.channel import (
    MONITOR_FUNCTION,
    Abandoned,
    Answered,
    Asserted,
    Changed,
    Chunk,
    Compared,
    Destroyed,
    Dropped,
    Event,
    EventReader,
    Injected,
    Note,
    Seen,
    Withdrawn,
)
from .._model.records import CardUse, Collective, Group, Meeting
from .._model.replicas import Roster, Snapshot
from .._model.run import GpuQueue, RankLog, Role, Run, Status, ThreadState
from .._record.stacks import split

# Takes a rank, "stdout" or "stderr", and one line without its end.
Echo = Callable[[int, str, str], None]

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
    def __init__(self, run: Run, echo: Echo, memory: BuilderMemory | None = None) -> None:
        self.run = run
        self.memory = memory or BuilderMemory(ReplicaLedger(run))
        self.ledger = Ledger(run, self.memory.ledger)
        self.notes: list[list[Note]] = [[] for _ in run.ranks]
        self.compared: list[deque[list[Collective]]] = [deque() for _ in run.ranks]
        self.asserted: dict[str, dict[int, Asserted]] = defaultdict(dict)  # By meeting and rank.
        self.unanswered: set[int] = set()  # The ranks that owe an answer to a `Look`.
        self._echo = echo
        shared: dict[Any, Any] = {}
        self._readers = [EventReader(shared) for _ in run.ranks]
        self._partial_lines: dict[tuple[int, str], str] = defaultdict(str)
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders: dict[tuple[int, str], Any] = defaultdict(lambda: decoder("replace"))

    def take(self, chunks: list[Chunk]) -> bool:
        """Return whether any rank made progress. Output is none: a polling loop may print."""
        progressed = withdrawn = False
        for rank, stream, data in chunks:
            log = self.run.ranks[rank]
            if stream == "events":
                for event in self._readers[rank].feed(data):
                    if type(event) is Collective:
                        log.records.append(event)
                    else:
                        self._apply(log, event)
                        _wake_from_withdrawn_calls(log)
                        withdrawn |= type(event) is Withdrawn
                    progressed |= type(event) not in (Seen, Roster, Snapshot)
            elif stream == "faults":
                dumps = self.memory.dumps
                dumps[rank] = dumps.get(rank, "") + data.decode(errors="replace")
            elif stream == "exit":
                self._note_exit(log, int(data))
                progressed = True
            else:
                self._take_output(log, stream, self._decoders[rank, stream].decode(data))
        if withdrawn:
            self.memory.ledger.clear_what_records_show()
            self.ledger = Ledger(self.run, self.memory.ledger)
        elif progressed:
            self.ledger.update()
        return progressed

    def _apply(self, log: RankLog, event: Event) -> None:
        match event:
            case Group():
                self.run.groups.setdefault(event.name, event)
            case Meeting():
                log.meetings.append(event)
            case Withdrawn():
                log.records.pop()
            case Changed(fields):
                vars(log).update(fields)
                if "status" in fields:
                    log.threads, log.still, log.queue = (), False, GpuQueue()
            case Answered(record, source):
                log.sources[record] = source
            case Dropped(record):
                log.dropped.add(record)
            case Abandoned(records):
                log.abandoned.update(records)
            case CardUse():
                log.cards.append(event)
            case Destroyed(group, stack):
                log.destroyed.setdefault(group, stack)
                log.threads, log.still = (), False  # It has moved since it was last looked at.
            case Injected(fault):
                log.injected.append(fault)
            case Compared(records):
                self.compared[log.rank].append(records)
            case Asserted(meeting):
                self.asserted[meeting.name][log.rank] = event
            case Roster():
                self.memory.replicas.declare(event)
            case Snapshot():
                self.memory.replicas.add(log.rank, event)
            case Seen():
                vars(log).update(event._asdict())
                self.unanswered.discard(log.rank)
            case Note():
                self.notes[log.rank].append(event)

    def _note_exit(self, log: RankLog, code: int) -> None:
        log.status, log.exit_code, log.threads = Status.DEAD, code, ()
        log.queue, log.provides = GpuQueue(), ()
        self.unanswered.discard(log.rank)
        # If the signal struck a thread of the backend's, the main one has the user's line.
        stacks = [thread.stack for thread in self.dumped_threads(log.rank) if thread.stack]
        if stacks and not log.exit_stack:
            log.exit_stack = stacks[0]

    def dumped_threads(self, rank: int) -> tuple[ThreadState, ...]:
        """From faulthandler's text: the thread that took the signal, else the main one, first."""
        threads = []
        for kind, text in reversed(_DUMPED_THREAD.findall(self.memory.dumps.get(rank, ""))):
            places = [(file, int(line), name) for file, line, name in _DUMPED_FRAME.findall(text)]
            if not any(name == MONITOR_FUNCTION for _, _, name in places):
                state = ThreadState("unnamed", Role.ACTIVE, *split(reversed(places)))
                threads.append((kind == "Thread", state))
        return tuple(state for _, state in sorted(threads, key=lambda pair: pair[0]))

    def _take_output(self, log: RankLog, stream: str, text: str) -> None:
        setattr(log, stream, (getattr(log, stream) + text)[-_KEPT_OUTPUT:])
        *lines, rest = (self._partial_lines[log.rank, stream] + text).split("\n")
        if len(rest) > _LONGEST_LINE:
            lines, rest = [*lines, rest], ""
        self._partial_lines[log.rank, stream] = rest
        for line in lines:
            self._echo(log.rank, stream, line)

    def flush(self) -> None:
        for (rank, stream), rest in self._partial_lines.items():
            if rest:
                self._echo(rank, stream, rest)


def _wake_from_withdrawn_calls(log: RankLog) -> None:
    """A thread may be seen in a call that the backend refuses a moment later."""
    if any(index >= len(log.records) for index in log.waits_in):
        log.threads = tuple(ThreadState(t.name, Role.ACTIVE, t.stack) for t in log.threads)
        log.still = False
