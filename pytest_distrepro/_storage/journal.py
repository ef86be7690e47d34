"""The journal: the saved results of trials, from which an interrupted command resumes.

It is a file of JSON lines that only ever grows. Each series of trials begins with a `Began` line,
and a series that got to its end closes with `FinishedLine`.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

import msgspec

from .._model.errors import InputError
from .._model.findings import Kind

VERSION = 1

Result = Literal["not run", "pass", "imbalanced", "mismatch", "hang", "crash"]
SEVERITY: tuple[Result, ...] = get_args(Result)  # The mildest comes first.
NOT_RUN: Result = "not run"

# Two failures are taken to be one bug if their kind and their exception's type are the same.
Bug = tuple[str, str]


class TrialRecord(msgspec.Struct, tag="probe", frozen=True):
    """What is kept of one trial. The names in quotes are those in the file."""

    subject: str = msgspec.field(name="case")
    result: Result = msgspec.field(name="outcome")
    kind: str = ""  # The kind of finding that was the root cause.
    message: str = ""
    numel: int | None = None  # A search notes the input size of a block's reduce-scatter.
    injected: bool = False
    exception: str | None = None  # The type's name, if a rank's own exception was the root cause.
    warnings: tuple[str, ...] = ()  # The kinds of the findings that only warned.

    @property
    def failed(self) -> bool:
        return self.result not in (NOT_RUN, "pass")

    @property
    def bug(self) -> Bug:
        return self.kind, self.exception or ""


def worst(records: Sequence[TrialRecord]) -> TrialRecord:
    """Return the most severe record, since one hang among passes is a program that hangs."""
    return max(records, key=lambda record: SEVERITY.index(record.result))


class Began(msgspec.Struct, tag="distrepro search"):
    """The line that opens a series of trials. Its seed is used again if the series is resumed."""

    version: int
    seed: int = 0
    virtual: bool = False


class RanWith(msgspec.Struct, tag="environment"):
    """The versions and variables that rank 0 reported in the first trial."""

    environment: dict[str, str]


class FinishedLine(msgspec.Struct, tag="finished"):
    pass


_Line = Began | TrialRecord | RanWith | FinishedLine


class Journal:
    """The journal of one question.

    The `question` is a text that holds all that the results depend on, and its digest names the
    file. If the last series in that file was left unfinished, it is taken up with its own seed,
    and `earlier` has its records. A finished series is run again, because the machine that it
    describes may have been mended since.
    """

    def __init__(
        self, folder: Path, question: str, seed: int, *, resume: bool = True, virtual: bool = False
    ) -> None:
        digest = hashlib.sha256(ascii(question).encode()).hexdigest()[:12]
        stem = "search-virtual" if virtual else "search"  # Real and virtual results never mix.
        self.path = folder / f"{stem}-{digest}.jsonl"
        self.seed = seed
        self.earlier: list[TrialRecord] = []
        self.environment: dict[str, str] = {}
        if resume and (lines := self._unfinished_series()):
            self._take_up(lines)
        else:
            folder.mkdir(parents=True, exist_ok=True)
            self._append(Began(VERSION, seed, virtual))

    def add(self, record: TrialRecord, environment: dict[str, str]) -> None:
        if environment and not self.environment:
            self.environment = environment
            self._append(RanWith(environment))
        self._append(record)

    def finish(self) -> None:
        self._append(FinishedLine())

    def _append(self, line: _Line) -> None:
        with self.path.open("ab") as file:
            if file.tell():  # The break comes first, so that a line cut by a kill spoils no other.
                file.write(b"\n")
            file.write(msgspec.json.encode(line))

    def _unfinished_series(self) -> list[_Line]:
        """Return the lines from the last `Began` on, or none if that series has finished.

        A line that cannot be decoded is skipped, since a kill may have cut it short.
        """
        if not self.path.exists():
            return []
        lines: list[_Line] = []
        for text in self.path.read_text("utf-8-sig", errors="replace").split("\n"):
            try:
                line = msgspec.json.decode(text, type=_Line)
            except msgspec.DecodeError:
                continue
            if isinstance(line, Began):
                lines = [line]
            elif isinstance(line, FinishedLine):
                lines = []
            elif lines:
                lines.append(line)
        return lines

    def _take_up(self, lines: Sequence[_Line]) -> None:
        for line in lines:
            match line:
                case Began(version) if version != VERSION:
                    raise InputError(
                        f"{self.path} has format {version}, and this version reads {VERSION}:"
                        " pass --fresh to start again"
                    )
                case Began():
                    self.seed = line.seed
                case RanWith() if not self.environment:
                    self.environment = line.environment
                case TrialRecord():
                    self.earlier.append(_migrated(line))


def _migrated(record: TrialRecord) -> TrialRecord:
    """Fill in `exception`, which the first journals of version 1 have only in their message."""
    if record.kind != Kind.RANK_ERROR or record.exception is not None:
        return record
    qualified_name = re.split(r"[: ]", record.message, maxsplit=1)[0]
    return msgspec.structs.replace(record, exception=qualified_name.rpartition(".")[2])
