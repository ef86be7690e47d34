"""A search's saved results: a file of JSON lines that only ever grows.

Each search begins with a `Began` line, and one that got to its end closes with `Finished`.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, get_args

import msgspec

from .._model.errors import InputError
from .._model.findings import Kind
from .._reproduce.confirm import Symptom

VERSION = 1

Result = Literal["not run", "pass", "imbalanced", "mismatch", "hang", "crash"]
SEVERITY: tuple[Result, ...] = get_args(Result)
NOT_RUN: Result = "not run"


class Began(msgspec.Struct, tag="distrepro search"):
    version: int
    seed: int = 0
    virtual: bool = False


class Probe(msgspec.Struct, tag="probe", frozen=True):
    """One run of one case."""

    case: str
    outcome: Result
    kind: str = ""
    message: str = ""
    numel: int | None = None  # The input of a block's reduce-scatter.
    injected: bool = False
    exception: str | None = None  # As in `Symptom`.
    warnings: tuple[str, ...] = ()  # Their kinds.

    @property
    def failed(self) -> bool:
        return self.outcome not in (NOT_RUN, "pass")

    @property
    def symptom(self) -> Symptom:
        return Symptom(self.kind, self.message, self.exception or "")


def worst(probes: Sequence[Probe]) -> Probe:
    """One hang among passes is a case that hangs."""
    return max(probes, key=lambda probe: SEVERITY.index(probe.outcome))


def _migrated(probe: Probe) -> Probe:
    """The first journals of version 1 name a rank's exception only at the head of the message."""
    if probe.kind != Kind.RANK_ERROR or probe.exception is not None:
        return probe
    qualified_name = re.split(r"[: ]", probe.message, maxsplit=1)[0]
    return msgspec.structs.replace(probe, exception=qualified_name.rpartition(".")[2])


class Ran(msgspec.Struct, tag="environment"):
    environment: dict[str, str]


class Finished(msgspec.Struct, tag="finished"):
    pass


_Line = Began | Probe | Ran | Finished


class Journal:
    def __init__(
        self, folder: Path, question: str, seed: int, *, resume: bool = True, virtual: bool = False
    ) -> None:
        """Take up the last search of this `question`, with its seed, if it was left unfinished.

        A finished one is run again: the machine that it describes may have been mended since.
        """
        digest = hashlib.sha256(ascii(question).encode()).hexdigest()[:12]
        stem = "search-virtual" if virtual else "search"  # The two never share a file.
        self.path = folder / f"{stem}-{digest}.jsonl"
        lines = self._last_search() if resume and self.path.exists() else []
        self.earlier = [_migrated(line) for line in lines if isinstance(line, Probe)]
        self.environment = next((each.environment for each in lines if isinstance(each, Ran)), {})
        if lines and isinstance(lines[0], Began):
            self.seed = lines[0].seed
        else:
            self.seed = seed
            folder.mkdir(parents=True, exist_ok=True)
            self._append(Began(VERSION, seed, virtual))

    def add(self, probe: Probe, environment: dict[str, str]) -> None:
        if environment and not self.environment:
            self.environment = environment
            self._append(Ran(environment))
        self._append(probe)

    def finish(self) -> None:
        self._append(Finished())

    def _append(self, line: _Line) -> None:
        with self.path.open("ab") as file:
            if file.tell():  # The break comes first, so that a line cut by a kill spoils no other.
                file.write(b"\n")
            file.write(msgspec.json.encode(line))

    def _last_search(self) -> list[_Line]:
        lines: list[_Line] = []
        for text in self.path.read_text("utf-8-sig", errors="replace").split("\n"):
            with suppress(msgspec.DecodeError):
                line = msgspec.json.decode(text, type=_Line)
                if isinstance(line, Began):
                    lines = [line]
                elif isinstance(line, Finished):
                    lines = []
                elif lines:
                    lines.append(line)
        if lines and isinstance(lines[0], Began) and lines[0].version != VERSION:
            raise InputError(
                f"{self.path} has format {lines[0].version}, and this version reads {VERSION}:"
                " pass --fresh to start again"
            )
        return lines
