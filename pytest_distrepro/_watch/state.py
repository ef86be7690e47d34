"""`JobState` is all that the coordinator knows and saves. It sorts processes into worlds.

Processes are of one world if they meet at the same store and agree on the world's size. A store may
serve again, after a restart or in a loop. Then the order of each node's messages tells them apart:

    node 0    rank 0 joins    rank 0 ends    rank 0 joins    <- rank 0 is taken: a new world
    node 1    rank 1 joins    rank 1 ends    rank 1 joins    <- the oldest world that lacks rank 1
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .._attach.spool import Rendezvous
from .._model.channel import Chunk, EventReader, Identity, Note
from .._model.findings import Kind
from .._model.run import RankLog, Run
from .._model.spec import MOST_SIMULATED_RANKS
from .._model.verdicts import Verdict
from .._storage.schemas import Loader
from .builder import BuilderState
from .messages import Bookmark, Gone, Hello, Leaving, NodeMessage, Output, Signalled

_IN_NO_WORLD = (0, 0)  # Worlds are numbered from 1.


class Process(NamedTuple):
    """One process in one world, as its node has numbered it."""

    node: int
    number: int


@dataclass
class WatchedWorld:
    """A world that is still followed: its processes, their records, and what has been reported."""

    number: int
    rendezvous: Rendezvous
    state: BuilderState
    members: dict[int, Process] = field(default_factory=dict)  # By rank.
    gone: set[int] = field(default_factory=set)  # The ranks whose process has ended.
    unread: list[Chunk] = field(default_factory=list)  # The builder has yet to take these.
    stalled_at: int | None = None  # The steps that it had taken, if a stall has been reported.
    # For each finding that was reported while it ran on: its kind, and whether it was proven.
    reported: list[tuple[Kind, bool]] = field(default_factory=list)
    withdrawn: set[Kind] = field(default_factory=set)  # The kinds of those that have passed.

    @property
    def nodes(self) -> set[int]:
        return {process.node for process in self.members.values()}

    def ranks_on(self, node: int) -> set[int]:
        return {rank for rank, process in self.members.items() if process.node == node}

    def has_room_for(self, node: int, rendezvous: Rendezvous, identity: Identity) -> bool:
        """Return whether a process that has just turned up on a node can be one of its ranks."""
        if identity.size != self.state.run.size or identity.rank in self.members:
            return False
        neighbours = self.ranks_on(node)
        if neighbours and neighbours <= self.gone:
            return False  # The world has ended on that node, so this is a restart.
        return self.rendezvous.admits(rendezvous)

    def take_unread(self) -> list[Chunk]:
        chunks = self.unread
        self.unread = []
        return chunks

    @property
    def reported_kinds(self) -> frozenset[Kind]:
        return frozenset(kind for kind, _ in self.reported)

    def kinds_with_news(self, found: Iterable[tuple[Kind, bool]]) -> set[Kind]:
        """Return the kinds that have more findings than were reported, or one that is now proven.

        Each of `found` is a finding's kind, and whether it is proven.
        """
        unreported = Counter(found) - Counter(self.reported)
        return {kind for kind, _ in unreported}

    def note_reported(self, verdicts: Sequence[Verdict]) -> None:
        """Note a report, which takes the place of any earlier one of the same kinds."""
        self._forget_reported({verdict.kind for verdict in verdicts})
        self.reported += [(verdict.kind, verdict.proven) for verdict in verdicts]

    def note_withdrawn(self, kinds: frozenset[Kind]) -> None:
        self._forget_reported(set(kinds))
        self.withdrawn |= kinds

    def _forget_reported(self, kinds: set[Kind]) -> None:
        self.reported = [(kind, proven) for kind, proven in self.reported if kind not in kinds]


@dataclass
class NodeEntry:
    """What the coordinator knows of one node."""

    host: str = ""
    bookmark: Bookmark = field(default_factory=Bookmark)  # The state covers its tape up to here.
    leaving: bool = False  # Its command has exited.
    dismissed: bool = False


@dataclass
class JobState:
    """All that is known of a job. With the rest of each node's tape, any node can carry on."""

    nodes: dict[int, NodeEntry] = field(default_factory=dict)
    worlds: dict[int, WatchedWorld] = field(default_factory=dict)  # Those that are still followed.
    worlds_seen: int = 0
    healthy_worlds: list[int] = field(default_factory=list)  # The last that had no finding.
    given_up: list[int] = field(default_factory=list)  # The last that were not watched to the end.
    # The number of each process's world, and its rank there.
    membership: dict[Process, tuple[int, int]] = field(default_factory=dict)
    # The events so far of the processes that have yet to say which rank they are.
    arriving: dict[Process, bytes] = field(default_factory=dict)

    def take(self, node: int, message: NodeMessage, load: Loader) -> None:
        """Take in one message from a node. `load` unpickles the events that it carries."""
        match message:
            case Hello(host):
                self.nodes[node].host = host
            case Output(number, "events", data) if Process(node, number) not in self.membership:
                self._take_first_events(Process(node, number), data, load)
            case Output(number, stream, data):
                if found := self._world_and_rank(Process(node, number)):
                    world, rank = found
                    world.unread.append(Chunk(rank, stream, data))
            case Gone(number, code):
                self._note_gone(Process(node, number), code)
            case Signalled():
                for world in self.worlds_on(node):
                    world.state.is_signalled = True
            case Leaving():
                self.nodes[node].leaving = True
                for world in self.worlds_on(node):
                    if world.ranks_on(node) - world.gone:  # Nobody will relay for these any more.
                        world.state.is_cancelled = True

    def worlds_on(self, node: int) -> list[WatchedWorld]:
        return [world for world in self.worlds.values() if node in world.nodes]

    def hosts_of(self, nodes: Iterable[int]) -> list[str]:
        return [self.nodes[node].host or f"node {node}" for node in sorted(nodes)]

    def _world_and_rank(self, process: Process) -> tuple[WatchedWorld, int] | None:
        """Return where a process belongs, or None if its world is not followed."""
        number, rank = self.membership.get(process, _IN_NO_WORLD)
        if number not in self.worlds:
            return None
        return self.worlds[number], rank

    def _note_gone(self, process: Process, code: int) -> None:
        if found := self._world_and_rank(process):
            world, rank = found
            world.unread.append(Chunk(rank, "exit", b"%d" % code))
            world.gone.add(rank)
        self.membership.pop(process, None)
        self.arriving.pop(process, None)

    def _take_first_events(self, process: Process, data: bytes, load: Loader) -> None:
        """Put a new process in its world, once its events have named its store and its rank."""
        data = self.arriving.pop(process, b"") + data
        events = EventReader({}, load).feed(data)
        rendezvous = next(events, None)
        identity = _first_identity(events)
        if not isinstance(rendezvous, Note) or identity is None:
            self.arriving[process] = data
            return
        if not 0 <= identity.rank < identity.size <= MOST_SIMULATED_RANKS:
            self.membership[process] = _IN_NO_WORLD  # torch refuses such a rank.
            return

        world = self._world_for(process.node, rendezvous.content, identity)
        world.members[identity.rank] = process
        world.state.run.ranks[identity.rank].host = self.nodes[process.node].host
        world.unread.append(Chunk(identity.rank, "events", data))
        self.membership[process] = (world.number, identity.rank)

    def _world_for(self, node: int, rendezvous: Rendezvous, identity: Identity) -> WatchedWorld:
        """Return the oldest world that has room for a process, or else a new one."""
        for world in self.worlds.values():
            if world.has_room_for(node, rendezvous, identity):
                world.rendezvous = world.rendezvous.with_member(rendezvous)
                return world
        self.worlds_seen += 1
        run = Run([RankLog(rank) for rank in range(identity.size)])
        world = WatchedWorld(self.worlds_seen, rendezvous, BuilderState.at_start(run))
        self.worlds[world.number] = world
        return world


def _first_identity(events: Iterable[object]) -> Identity | None:
    for event in events:
        if isinstance(event, Identity):
            return event
    return None
