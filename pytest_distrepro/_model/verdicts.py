"""A verdict: a finding once it is in words. Errors carry it and artifacts store it.

Only `_report.wording` makes one, and no code reads its words back.
"""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Literal, NamedTuple

from .errors import DistReproError
from .findings import Kind
from .frames import own_frames
from .records import Frame, Stack
from .text import place_text, ranks_text, table, wrapped

_MOST_ROWS = 6  # With two tables and the advice, a report still fits a screen.
_MOST_PARTINGS = 3
_MOST_FUNCTIONS = 10
_WIDTH = 98


class Row(NamedTuple):
    """What one rank did, in words, and where."""

    rank: int
    action: str
    stack: Stack = ()
    record: int | None = None  # An index into the rank's records.


class Table(NamedTuple):
    """One section of a verdict, with a row for each rank."""

    title: str
    sites: tuple[Row, ...]

    def lines(self) -> list[str]:
        """Return the title, and a line for each set of ranks that did the same on the same line."""
        folded: dict[tuple[str, Stack], list[int]] = {}
        for site in sorted(self.sites, key=lambda site: site.rank):
            folded.setdefault((site.action, own_frames(site.stack)), []).append(site.rank)

        # A long table keeps its rarest rows, which are the telling ones, and its commonest.
        dropped: list[list[int]] = []
        if len(folded) > _MOST_ROWS:
            by_size = sorted(folded, key=lambda key: len(folded[key]))
            dropped = [folded.pop(key) for key in by_size[_MOST_ROWS - 2 : -1]]

        stacks = [stack for _, stack in folded]
        rows = []
        for (action, stack), ranks in folded.items():
            if frame := _telling_frame(stack, stacks):
                rows.append((ranks_text(ranks), action, place_text(frame), frame.code))
            else:
                rows.append((ranks_text(ranks), action, "", ""))

        lines = table(rows)
        if self.title:
            lines.insert(0, self.title)
        if dropped:
            lines.append(f"... and {len(dropped)} more rows, for {ranks_text(chain(*dropped))}")
        return lines + self._partings()

    def _partings(self) -> list[str]:
        """Return lines that show where ranks on one line of the user's part within a library.

        If all ranks are in `trainer.fit()`, that line alone says nothing.
        """
        by_line: dict[Stack, dict[Stack, list[int]]] = {}
        for site in sorted(self.sites, key=lambda site: site.rank):
            stacks = by_line.setdefault(own_frames(site.stack), {})
            stacks.setdefault(site.stack, []).append(site.rank)
        for stacks in by_line.values():
            if len(stacks) > 1:
                return _library_lines(stacks)
        return []


def _library_lines(parted: dict[Stack, list[int]]) -> list[str]:
    """Show each stack by its first frame that the others lack, and the functions below that."""
    rarest = sorted(parted, key=lambda stack: len(parted[stack]))[:_MOST_PARTINGS]
    shared = 0
    for frames in zip(*rarest, strict=False):
        if len(set(frames)) > 1:
            break
        shared += 1

    rows, paths = [], []
    for stack in rarest:
        frame, *below = stack[shared:] or stack[-1:]
        rows.append((ranks_text(parted[stack]), place_text(frame), frame.code))
        paths.append(_call_path(below))
    indent = " " * (max(len(row[0]) for row in rows) + 2)
    lines = ["inside that line, they part at"]
    for line, path in zip(table(rows), paths, strict=True):
        lines.append(line)
        lines += [indent + part for part in wrapped(path, _WIDTH - len(indent))]
    return lines


def _call_path(frames: Sequence[Frame]) -> str:
    """Return text such as '> fit > save', without repeats and without the middle of a long path."""
    names = [name for name, _ in groupby(frame.function for frame in frames)]
    if len(names) > _MOST_FUNCTIONS:
        names = [*names[: _MOST_FUNCTIONS - 2], "...", names[-1]]
    return " > ".join(["", *names]).strip()


def _telling_frame(stack: Stack, others: Sequence[Stack]) -> Frame | None:
    """Return the innermost frame that tells a stack from the others.

    Where two rows end in the same helper, that is the helper's caller.
    """
    if not stack:
        return None
    alike = [other for other in others if other != stack]
    for depth, frame in enumerate(reversed(stack), 1):
        alike = [other for other in alike if other[-depth:][:1] == (frame,)]
        if not alike:
            return frame
    return stack[-1]


@dataclass(frozen=True)
class Verdict:
    """One finding as the user reads it. `Finding` describes the fields that the two share."""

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
    def label(self) -> str:
        """Return what `watch` and `explain` print before the headline."""
        if self.severity == "warning":
            return f"{self.kind} (a warning)"
        return self.kind

    @property
    def sites(self) -> list[Row]:
        sites: list[Row] = []
        for section in self.sections:
            sites += section.sites
        return sites

    @property
    def message(self) -> str:
        """Return the whole report: the headline, then the tables, the notes and the stacks."""
        evidence = ["\n".join(section.lines()) for section in self.sections if section.sites]
        paragraphs = []
        for text in (*self.notes, self.advice):
            if text:
                paragraphs.append("\n".join(wrapped(text, _WIDTH)))
        evidence.append("\n".join(paragraphs))

        parts = [self.headline, *self.details]
        for part in evidence:
            if part:
                parts.append(textwrap.indent(part, "  "))
        for stack in self.stacks:
            parts.append(textwrap.indent(stack, "  "))
        return "\n\n".join(parts)

    @property
    def line(self) -> Frame | None:
        """Return the one line to open first, which is a culprit's if there is one."""
        for site in sorted(self.sites, key=lambda site: site.rank not in self.culprits):
            if site.stack:
                return own_frames(site.stack)[-1]
        return None


def error_for(root_cause: Verdict, *others: Verdict) -> DistReproError:
    """Return the exception that fails a test for these verdicts."""
    verdicts = (root_cause, *others)
    error = root_cause.kind.error("\n\nAlso: ".join(verdict.message for verdict in verdicts))
    error.findings = verdicts
    return error
