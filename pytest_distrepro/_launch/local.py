"""The ranks of one world that run on this machine, and the files that they talk through."""

from __future__ import annotations

import logging
import os
import pickle
import socket
import tempfile
import time
from contextlib import suppress
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import NamedTuple

from .._model.channel import (
    CANNOT_WRITE,
    STREAMS,
    Again,
    Chunk,
    Command,
    RankStart,
    StreamName,
    stream_path,
)
from .._model.errors import InputError
from .._model.spec import WorldSpec
from .forkserver.client import TemplateSet
from .forkserver.messages import DumpStacks, End, Exited, Start

_log = logging.getLogger(__name__)

# Seconds. Polling spares each collective the cost of waking the supervisor. It slows down while
# ranks are left to work, so that it takes little from them where cores are few.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 0.04
_MOST_BYTES = 1 << 20  # Per stream and poll.
_LONGEST_END = 60  # Seconds. A GPU driver can take a while to let go of a killed process.


class Share(NamedTuple):
    """The part of a world that one node runs."""

    spec: WorldSpec
    ranks: range
    node: int
    nodes: int
    reusable: bool = False


class LocalRanks:
    """The running ranks of one world on this machine.

    Each rank appends its events and output to files, which `poll` reads from where it last stopped.
    Commands go the other way through a FIFO, and never block: what does not fit is sent later.
    """

    def __init__(self, templates: TemplateSet, folder: Path) -> None:
        self._templates, self._folder = templates, folder
        self._offsets: dict[tuple[int, StreamName, str], int] = {}
        self._fifos: dict[int, int] = {}
        self._unsent: dict[int, bytearray] = {}
        self._asked = time.monotonic()  # When ranks were last given something to answer.

    def start(self, start: RankStart, listener: socket.socket | None) -> None:
        """Start one rank, which serves the store on `listener` if it is given one."""
        rank = start.rank
        for stream in STREAMS:
            path = stream_path(self._folder, rank, stream)
            path.touch()
            self._offsets[rank, stream, str(path)] = 0
        commands = stream_path(self._folder, rank, "commands")
        os.mkfifo(commands)
        self._fifos[rank] = os.open(commands, os.O_RDWR | os.O_NONBLOCK)
        self._unsent[rank] = bytearray()
        template = self._templates.for_rank(rank)
        _log.debug("starting rank %d, with its files in %s", rank, self._folder)
        template.send(Start(start, listener is not None))
        if listener:
            with suppress(OSError):
                send_handle(template.connection, listener.fileno(), 0)

    def restart(self, again: Again) -> None:
        """Hand a paused rank on to its next world.

        It gets a new file of events, so that nothing late from the last world is taken for this
        one's.
        """
        rank = again.start.rank
        events = stream_path(self._folder, rank, "events")
        events.unlink()
        events.touch()
        self._offsets[rank, "events", str(events)] = 0
        self.tell(rank, again)

    def any_has_exited(self) -> bool:
        return any(template.connection.poll() for template in self._templates.processes)

    def poll(self) -> list[Chunk]:
        """Pause briefly, and return what the ranks have written since, followed by any exits."""
        left_alone = time.monotonic() - self._asked
        time.sleep(min(max(left_alone / 50, _SHORTEST_PAUSE), _LONGEST_PAUSE))
        for rank in self._fifos:
            self._flush(rank)
        exits: list[Exited] = []
        for template in self._templates.processes:
            while template.connection.poll():
                exits.append(template.receive())
        if any(code == CANNOT_WRITE for _, code in exits):
            raise InputError(
                f"the disk is full, or a limit is reached: the ranks cannot write their records in"
                f" {tempfile.gettempdir()}. Make room there, or set TMPDIR to another folder"
            )
        chunks = self.read(everything=bool(exits))
        return chunks + [Chunk(rank, "exit", b"%d" % code) for rank, code in exits]

    def read(self, *, everything: bool) -> list[Chunk]:
        """Return what is new in each file. The amount is limited, unless `everything` is set."""
        chunks = []
        for (rank, stream, path), offset in self._offsets.items():
            if os.stat(path).st_size > offset:  # noqa: PTH116 (Path would triple the cost)
                with Path(path).open("rb") as file:
                    file.seek(offset)
                    data = file.read(-1 if everything else _MOST_BYTES)
                self._offsets[rank, stream, path] += len(data)
                chunks.append(Chunk(rank, stream, data))
        return chunks

    def tell(self, rank: int, command: Command) -> None:
        self._asked = time.monotonic()
        self._unsent[rank] += pickle.dumps(command)
        self._flush(rank)

    def _flush(self, rank: int) -> None:
        if unsent := self._unsent[rank]:
            with suppress(BlockingIOError):
                del unsent[: os.write(self._fifos[rank], unsent)]

    def dump_stacks(self, rank: int) -> None:
        self._templates.for_rank(rank).send(DumpStacks(rank))

    def end(self) -> list[Chunk]:
        """Kill the ranks and their children, and return the rest of what they wrote."""
        try:
            for template in self._templates.processes:
                template.send(End())
            for template in self._templates.processes:
                while not isinstance(template.receive(_LONGEST_END), End):
                    pass
        finally:
            self.close()
        return self.read(everything=True)

    def close(self) -> None:
        while self._fifos:
            os.close(self._fifos.popitem()[1])


def torchrun_variables(share: Share, rank: int, address: tuple[str, int]) -> dict[str, str]:
    """Return the variables that torchrun would set for one of a node's ranks."""
    variables = {
        "RANK": rank,
        "ROLE_RANK": rank,
        "LOCAL_RANK": share.ranks.index(rank),
        "WORLD_SIZE": share.spec.size,
        "LOCAL_WORLD_SIZE": len(share.ranks),
        "GROUP_RANK": share.node,
        "GROUP_WORLD_SIZE": share.nodes,
        "ROLE_NAME": "default",
        "ROLE_WORLD_SIZE": share.spec.size,
        "MASTER_ADDR": address[0],
        "MASTER_PORT": address[1],
        "TORCHELASTIC_RUN_ID": "distrepro",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": True,  # So no rank opens a store of its own to the network.
    }
    return {name: str(value) for name, value in variables.items()}
