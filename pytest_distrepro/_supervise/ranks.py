"""All that watching asks of running ranks, wherever they are and whoever started them."""

from __future__ import annotations

from typing import Protocol

from .._model.channel import Chunk, Command


class Ranks(Protocol):
    def poll(self) -> list[Chunk]:
        """What is new, after a short pause."""

    def tell(self, rank: int, command: Command) -> None: ...

    def dump_stacks(self, rank: int) -> None:
        """Have a rank that does not answer write its stacks to its "faults" stream."""
