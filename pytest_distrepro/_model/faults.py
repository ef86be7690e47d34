"""An injected fault, and the collectives that it picks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Literal

from .records import Collective


@dataclass(frozen=True, repr=False)
class Fault:
    """A delay, stall or kill to inject. The public `faults` module makes these, and explains them.

    The fields after `seconds` say which calls it strikes. Each that is None matches any call.
    """

    action: Literal["delay", "stall", "kill"]
    seconds: float | None = None
    ranks: tuple[int, ...] | None = None
    op: str | None = None
    numel: int | range | None = None
    unit: str | None = None
    at: int | None = None
    when_env: tuple[tuple[str, str | None], ...] | None = None

    def applies_to(self, rank: int, environment: Mapping[str, str]) -> bool:
        """Return whether the fault is meant for this rank, which has these variables set."""
        if self.ranks is not None and rank not in self.ranks:
            return False
        return all(environment.get(name) == value for name, value in self.when_env or ())

    def matches(self, record: Collective) -> bool:
        """Return whether a call has the op, the unit and the size that the fault asks for.

        The size is that of the call's input, or of its output if it has no input.
        """
        if self.op not in (None, record.op) or self.unit not in (None, record.unit):
            return False
        numel = record.numel_out if record.numel_in is None else record.numel_in
        if isinstance(self.numel, range):
            return numel is not None and numel in self.numel
        return self.numel in (None, numel)

    def __repr__(self) -> str:
        """Return the source of the call that makes this fault."""
        values = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        values["when_env"] = dict(self.when_env) if self.when_env else None
        given = ", ".join(f"{key}={value!r}" for key, value in values.items() if value is not None)
        return f"faults.{self.action}({given})"
