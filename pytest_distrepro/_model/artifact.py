"""The file in which `--dist-artifacts` keeps a run: `run.json`."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from typing import Annotated

import msgspec

from .errors import InputError
from .records import Collective
from .run import Evidence, Run

FILE_NAME = "run.json"
FORMAT = "pytest-distrepro run"
VERSION = 1


@dataclass
class _Header:
    format: str
    version: int


@dataclass
class _Artifact(_Header):
    name: str
    run: Run  # Less its records, which repeat and so are stored once each.
    records: list[Collective]
    sequences: list[list[Annotated[int, msgspec.Meta(ge=0)]]]  # By rank, into `records`.


def encode(name: str, run: Run) -> bytes:
    distinct = {id(record): record for log in run.ranks for record in log.records}
    numbers = {identity: number for number, identity in enumerate(distinct)}
    sequences = [[numbers[id(record)] for record in log.records] for log in run.ranks]
    bare = replace(run, ranks=[replace(log, records=[]) for log in run.ranks])
    artifact = _Artifact(FORMAT, VERSION, name, bare, list(distinct.values()), sequences)
    data = msgspec.to_builtins(artifact)
    del data["run"]["evidence"]  # Only watched runs are kept, and those lack nothing.
    # A file name that is not UTF-8 holds surrogates, which msgspec neither writes nor reads.
    return json.dumps(data, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def decode(data: bytes) -> tuple[str, Run]:
    """The test's name and its run."""
    try:
        header = msgspec.json.decode(data, type=_Header)
        if header.format != FORMAT:
            raise InputError(f"not an artifact: its format is {header.format!r}")
        if header.version != VERSION:
            raise InputError(f"artifact version {header.version} needs a newer pytest-distrepro")
        artifact = msgspec.json.decode(data, type=_Artifact)
        for log, sequence in zip(artifact.run.ranks, artifact.sequences, strict=True):
            log.records = [artifact.records[number] for number in sequence]
    except (msgspec.DecodeError, ValueError, IndexError) as error:
        raise InputError(f"damaged artifact: {error}") from None
    return artifact.name, replace(artifact.run, evidence=Evidence())
