"""A finding: one verdict with its evidence, and how it reads."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, NamedTuple

from .frames import own_frames
from .records import Frame, Stack
from .text import place_text, ranks_text, table

_MOST_ROWS = 6  # With two sections and the advice, a report still fits a screen.
_WIDTH = 98


class Kind(StrEnum):
    COLLECTIVE_MISMATCH = "collective_mismatch"
    P2P_MISMATCH = "p2p_mismatch"
    FORWARD_ORDER_VIOLATION = "forward_order_violation"
    MISSING_RANK = "missing_rank"
    P2P_DEADLOCK = "p2p_deadlock"
    P2P_HANG_AFTER_ABORT = "p2p_hang_after_abort"
    GROUP_CYCLE = "group_cycle"
    GROUP_CREATION = "group_creation"
    UNUSED_PARAMETER = "unused_parameter"
    STALL = "stall"
    TRANSPORT_STALL = "transport_stall"
    INIT_TIMEOUT = "init_timeout"
    BARRIER_DEADLOCK = "barrier_deadlock"
    RANK_CRASH = "rank_crash"
    RANK_ERROR = "rank_error"
    UNIT_IMBALANCE = "unit_imbalance"
    NCCL_HAZARD = "nccl_hazard"
    UNWAITED_WORK = "unwaited_work"


MISMATCHES = frozenset({Kind.COLLECTIVE_MISMATCH, Kind.P2P_MISMATCH, Kind.FORWARD_ORDER_VIOLATION})
DEADLOCKS = frozenset(
    {
        Kind.MISSING_RANK,
        Kind.P2P_DEADLOCK,
        Kind.P2P_HANG_AFTER_ABORT,
        Kind.GROUP_CYCLE,
        Kind.GROUP_CREATION,
        Kind.UNUSED_PARAMETER,
    }
)
STALLS = frozenset({Kind.STALL, Kind.TRANSPORT_STALL, Kind.INIT_TIMEOUT, Kind.BARRIER_DEADLOCK})
WARNINGS = frozenset({Kind.NCCL_HAZARD, Kind.UNWAITED_WORK})
# The other kinds say that a rank did not run to its end, which can never be a pass. Switching off
# `rank_crash` excuses an injected kill, and no other.
OPTIONAL = MISMATCHES | DEADLOCKS | WARNINGS | {Kind.RANK_CRASH}


class Site(NamedTuple):
    """Where one rank was, and what it did there."""

    rank: int
    action: str
    stack: Stack = ()
    record: int | None = None  # An index into the rank's records.


class Section(NamedTuple):
    title: str
    sites: tuple[Site, ...]

    def lines(self) -> list[str]:
        """The title, then a row for each set of ranks that did the same thing on the same line."""
        folded: dict[tuple[str, Stack], list[int]] = {}
        for site in sorted(self.sites, key=lambda site: site.rank):
            folded.setdefault((site.action, own_frames(site.stack)), []).append(site.rank)
        # The rarest rows are the telling ones, so a long table drops those in the middle.
        by_size = sorted(folded, key=lambda key: len(folded[key]))
        dropped = by_size[_MOST_ROWS - 2 : -1] if len(folded) > _MOST_ROWS else []
        hidden = [rank for key in dropped for rank in folded.pop(key)]
        rows = []
        for (action, stack), ranks in folded.items():
            frame = _telling_frame(stack, [other for _, other in folded])
            place = (place_text(frame), frame.code) if frame else ("", "")
            rows.append((ranks_text(ranks), action, *place))
        more = [f"... and {len(dropped)} more rows, for {ranks_text(hidden)}"] if hidden else []
        return [*filter(None, [self.title]), *table(rows), *more]


def _telling_frame(stack: Stack, others: Sequence[Stack]) -> Frame | None:
    """The innermost frame or, where another row ends in the same helper, its caller."""
    rivals = [other for other in others if other != stack]
    for depth, frame in enumerate(reversed(stack), 1):
        rivals = [other for other in rivals if other[-depth:][:1] == (frame,)]
        if not rivals:
            return frame
    return stack[-1] if stack else None


@dataclass(frozen=True)
class Finding:
    kind: Kind
    headline: str
    culprits: tuple[int, ...] = ()
    sections: tuple[Section, ...] = ()
    details: tuple[str, ...] = ()  # Shown as they are, after the headline: tracebacks, tables.
    notes: tuple[str, ...] = ()  # Prose, after the sections.
    advice: str = ""
    stacks: tuple[str, ...] = ()  # Every thread's stack, with like ranks folded.
    cycle: tuple[int, ...] = ()  # Each of these ranks waits for the next, the last for the first.
    proven: bool = True  # False where the evidence leaves another reading open.

    @property
    def severity(self) -> Literal["error", "warning"]:
        return "warning" if self.kind in WARNINGS else "error"

    @property
    def sites(self) -> list[Site]:
        return [site for section in self.sections for site in section.sites]

    @property
    def message(self) -> str:
        prose = [textwrap.fill(text, _WIDTH) for text in (*self.notes, self.advice) if text]
        tables = ["\n".join(section.lines()) for section in self.sections if section.sites]
        evidence = [textwrap.indent(part, "  ") for part in (*tables, "\n".join(prose)) if part]
        stacks = [textwrap.indent(stack, "  ") for stack in self.stacks]
        return "\n\n".join([self.headline, *self.details, *evidence, *stacks])

    @property
    def line(self) -> Frame | None:
        """The one line to open first: a culprit's, where there is one."""
        sites = sorted(self.sites, key=lambda site: site.rank not in self.culprits)
        return next((own_frames(site.stack)[-1] for site in sites if site.stack), None)
