"""A verdict: a finding once it is in words. Errors carry it and artifacts store it.

Only `_report.wording` makes one, and no code reads its words back.
"""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Literal, NamedTuple

from .errors import DistReproError
from .findings import Kind
from .frames import own_frames
from .records import Frame, Stack
from .text import place_text, ranks_text, table, wrapped

_MOST_ROWS = 6  # With two tables and the advice, a report still fits a screen.
_MOST_PARTINGS, _MOST_FUNCTIONS = 3, 10
_WIDTH = 98


class Row(NamedTuple):
    rank: int
    action: str
    stack: Stack = ()
    record: int | None = None  # An index into the rank's records.


class Table(NamedTuple):
    title: str
    sites: tuple[Row, ...]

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
        return [*filter(None, [self.title]), *table(rows), *more, *self._inside()]

    def _inside(self) -> list[str]:
        """Where ranks on one line of the user's, such as `trainer.fit()`, part within a library."""
        by_line: dict[Stack, dict[Stack, list[int]]] = {}
        for site in sorted(self.sites, key=lambda site: site.rank):
            stacks = by_line.setdefault(own_frames(site.stack), {})
            stacks.setdefault(site.stack, []).append(site.rank)
        parted = next((stacks for stacks in by_line.values() if len(stacks) > 1), None)
        return _library_lines(parted) if parted else []


def _library_lines(parted: dict[Stack, list[int]]) -> list[str]:
    """For each stack: its first frame that the others lack, and the functions below that."""
    rarest = sorted(parted, key=lambda stack: len(parted[stack]))[:_MOST_PARTINGS]
    depths = zip(*rarest, strict=False)
    shared = len(list(takewhile(lambda frames: len(set(frames)) == 1, depths)))
    rows, paths = [], []
    for stack in rarest:
        frame, *below = stack[shared:] or stack[-1:]
        rows.append((ranks_text(parted[stack]), place_text(frame), frame.code))
        paths.append([name for name, _ in groupby(each.function for each in below)])
    indent = " " * (max(len(row[0]) for row in rows) + 2)
    lines = ["inside that line, they part at"]
    for line, names in zip(table(rows), paths, strict=True):
        if len(names) > _MOST_FUNCTIONS:
            names = [*names[: _MOST_FUNCTIONS - 2], "...", names[-1]]
        path = " > ".join(["", *names]).strip()
        lines += [line, *(indent + part for part in wrapped(path, _WIDTH - len(indent)))]
    return lines


def _telling_frame(stack: Stack, others: Sequence[Stack]) -> Frame | None:
    """The innermost frame or, where another row ends in the same helper, its caller."""
    rivals = [other for other in others if other != stack]
    for depth, frame in enumerate(reversed(stack), 1):
        rivals = [other for other in rivals if other[-depth:][:1] == (frame,)]
        if not rivals:
            return frame
    return stack[-1] if stack else None


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    headline: str
    culprits: tuple[int, ...] = ()
    sections: tuple[Table, ...] = ()
    details: tuple[str, ...] = ()  # Shown as they are, after the headline: tracebacks, tables.
    notes: tuple[str, ...] = ()  # Prose, after the sections.
    advice: str = ""
    stacks: tuple[str, ...] = ()  # Every thread's stack, with like ranks folded.
    cycle: tuple[int, ...] = ()
    proven: bool = True
    fatal: bool = False  # An error, even if its kind is only a warning.

    @property
    def severity(self) -> Literal["error", "warning"]:
        return "error" if self.fatal else self.kind.severity

    @property
    def sites(self) -> list[Row]:
        return [site for section in self.sections for site in section.sites]

    @property
    def message(self) -> str:
        prose = ["\n".join(wrapped(text, _WIDTH)) for text in (*self.notes, self.advice) if text]
        tables = ["\n".join(section.lines()) for section in self.sections if section.sites]
        evidence = [textwrap.indent(part, "  ") for part in (*tables, "\n".join(prose)) if part]
        stacks = [textwrap.indent(stack, "  ") for stack in self.stacks]
        return "\n\n".join([self.headline, *self.details, *evidence, *stacks])

    @property
    def line(self) -> Frame | None:
        """The one line to open first: a culprit's, where there is one."""
        sites = sorted(self.sites, key=lambda site: site.rank not in self.culprits)
        return next((own_frames(site.stack)[-1] for site in sites if site.stack), None)


def error_for(root_cause: Verdict, *others: Verdict) -> DistReproError:
    verdicts = (root_cause, *others)
    error = root_cause.kind.error("\n\nAlso: ".join(verdict.message for verdict in verdicts))
    error.findings = verdicts
    return error
