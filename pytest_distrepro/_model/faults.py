"""An injected fault, and the collectives that it picks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Literal

from .records import Collective


@dataclass(frozen=True, repr=False)
class Fault:
    action: Literal["delay", "stall", "kill"]
    seconds: float | None = None
    ranks: tuple[int, ...] | None = None
    op: str | None = None
    numel: int | range | None = None
    unit: str | None = None
    at: int | None = None
    when_env: tuple[tuple[str, str | None], ...] | None = None

    def applies_to(self, rank: int, environment: Mapping[str, str]) -> bool:
        chosen = self.ranks is None or rank in self.ranks
        return chosen and all(environment.get(name) == value for name, value in self.when_env or ())

    def matches(self, record: Collective) -> bool:
        numel = record.numel_out if record.numel_in is None else record.numel_in
        sizes = (self.numel,) if isinstance(self.numel, int) else self.numel
        return (
            self.op in (None, record.op)
            and self.unit in (None, record.unit)
            and (sizes is None or (numel is not None and numel in sizes))
        )

    def __repr__(self) -> str:
        """The call that makes this fault."""
        values = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        values["when_env"] = dict(self.when_env) if self.when_env else None
        given = ", ".join(f"{key}={value!r}" for key, value in values.items() if value is not None)
        return f"faults.{self.action}({given})"
