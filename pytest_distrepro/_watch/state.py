"""`JobState` is all that the coordinator knows, and saves. It sorts processes into worlds.

Processes are of one world if they meet at the same place and agree on its size. The same place may
serve again, after a restart or in a loop, and there the order on each node's tape tells:

    node 0    rank 0 joins    rank 0 ends    rank 0 joins     <- its seat is taken: a new world
    node 1    rank 1 joins    rank 1 ends    rank 1 joins     <- the oldest with its seat free
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from .._attach.spool import Rendezvous
from .._model.channel import Chunk, EventReader, Identity, Note
from .._model.run import RankLog, Run
from .._model.spec import MOST_SIMULATED_RANKS
from .._storage.schemas import Load
from .building import BuilderState
from .messages import Bookmark, Gone, Hello, Leaving, NodeMessage, Output, Signalled


class Process(NamedTuple):
    node: int
    number: int


@dataclass
class WatchedWorld:
    number: int
    rendezvous: Rendezvous
    state: BuilderState
    members: dict[int, Process] = field(default_factory=dict)  # By rank.
    gone: set[int] = field(default_factory=set)
    unread: list[Chunk] = field(default_factory=list)
    stalled_at: int | None = None  # The steps that it had taken, if a stall has been reported.
    divergences_reported: int = 0  # While it ran.
    has_rejoined: bool = False  # Replicas that were reported as apart have come together again.

    @property
    def nodes(self) -> set[int]:
        return {process.node for process in self.members.values()}

    def ranks_on(self, node: int) -> set[int]:
        return {rank for rank, process in self.members.items() if process.node == node}

    def has_room_for(self, node: int, rendezvous: Rendezvous, identity: Identity) -> bool:
        if identity.size != self.state.run.size or identity.rank in self.members:
            return False
        neighbours = self.ranks_on(node)
        is_over_here = bool(neighbours) and neighbours <= self.gone
        return self.rendezvous.admits(rendezvous) and not is_over_here

    def take_unread(self) -> list[Chunk]:
        chunks, self.unread = self.unread, []
        return chunks


@dataclass
class NodeEntry:
    host: str = ""
    bookmark: Bookmark = field(default_factory=Bookmark)
    leaving: bool = False
    dismissed: bool = False


@dataclass
class JobState:
    nodes: dict[int, NodeEntry] = field(default_factory=dict)
    worlds: dict[int, WatchedWorld] = field(default_factory=dict)  # Those that are still followed.
    worlds_seen: int = 0
    sound_worlds: list[int] = field(default_factory=list)  # Kept, though without a finding.
    given_up: list[int] = field(default_factory=list)  # The last worlds not watched to their end.
    seats: dict[Process, tuple[int, int]] = field(default_factory=dict)  # A world and a rank.
    arriving: dict[Process, bytes] = field(default_factory=dict)  # Yet to say which rank they are.

    def take(self, node: int, message: NodeMessage, load: Load) -> None:
        """Take in one message from a node. `load` unpickles the events that it carries."""
        match message:
            case Hello(host):
                self.nodes[node].host = host
            case Output(number, "events", data) if Process(node, number) not in self.seats:
                self._receive(Process(node, number), data, load)
            case Output(number, stream, data):
                if seat := self._seat(Process(node, number)):
                    seat[0].unread.append(Chunk(seat[1], stream, data))
            case Gone(number, code):
                self._see_off(Process(node, number), code)
            case Signalled():
                for world in self.worlds_on(node):
                    world.state.signalled = True
            case Leaving():
                self.nodes[node].leaving = True
                for world in self.worlds_on(node):  # Nobody relays for a rank that is still there.
                    world.state.cancelled |= not world.ranks_on(node) <= world.gone

    def worlds_on(self, node: int) -> list[WatchedWorld]:
        return [world for world in self.worlds.values() if node in world.nodes]

    def hosts_of(self, nodes: Iterable[int]) -> list[str]:
        return [self.nodes[node].host or f"node {node}" for node in sorted(nodes)]

    def _seat(self, process: Process) -> tuple[WatchedWorld, int] | None:
        number, rank = self.seats.get(process, (0, 0))
        return (self.worlds[number], rank) if number in self.worlds else None

    def _see_off(self, process: Process, code: int) -> None:
        if seat := self._seat(process):
            world, rank = seat
            world.unread.append(Chunk(rank, "exit", b"%d" % code))
            world.gone.add(rank)
        self.seats.pop(process, None)
        self.arriving.pop(process, None)

    def _receive(self, process: Process, data: bytes, load: Load) -> None:
        data = self.arriving.pop(process, b"") + data
        events = EventReader({}, load).feed(data)
        first = next(events, None)
        identity = next((event for event in events if isinstance(event, Identity)), None)
        if not isinstance(first, Note) or identity is None:
            self.arriving[process] = data
        elif 0 <= identity.rank < identity.size <= MOST_SIMULATED_RANKS:
            world = self._world_for(process.node, first.content, identity)
            world.members[identity.rank] = process
            world.state.run.ranks[identity.rank].host = self.nodes[process.node].host
            world.unread.append(Chunk(identity.rank, "events", data))
            self.seats[process] = world.number, identity.rank
        else:
            self.seats[process] = 0, 0  # In no world: torch refuses such a rank.

    def _world_for(self, node: int, rendezvous: Rendezvous, identity: Identity) -> WatchedWorld:
        for world in self.worlds.values():
            if world.has_room_for(node, rendezvous, identity):
                world.rendezvous = world.rendezvous.with_member(rendezvous)
                return world
        self.worlds_seen += 1
        run = Run([RankLog(rank) for rank in range(identity.size)])
        world = WatchedWorld(self.worlds_seen, rendezvous, BuilderState.at_start(run))
        self.worlds[world.number] = world
        return world
