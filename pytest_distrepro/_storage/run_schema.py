"""The layout of `run.json`, and how a `Run` becomes that and comes back.

`Run`, `RankLog` and `Failure` belong to the rules, and change as the rules need. The classes here
belong to the file, and change only in ways that leave earlier files readable:

- A new field gets a default.
- A renamed field keeps its key in the file, through `field(name=...)`.
- A field whose meaning changes is translated in `store` and `restore`.

A field is copied to and from the model's field of the same name. The small immutable records, such
as a `Collective`, are stored as they are, and a test holds them to their released keys.
"""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Struct, field

from .._model.findings import Kind
from .._model.parity import Comparison
from .._model.records import CardUse, Caught, Collective, Group, Meeting, Race, Resource, Stack
from .._model.replicas import History, Moment, ReplicaSet, Reunions, Snapshot, Snapshots
from .._model.run import DDPSetup, Ending, Failure, GpuQueue, RankLog, Run, Status, ThreadState
from .._model.verdicts import Verdict

T = TypeVar("T")


class StoredFailure(Struct):
    type_name: str
    message: str
    verb: Literal["fail", "skip", "xfail", "reject"] = "fail"
    when: str = "call"
    traceback: str = ""
    stack: Stack = ()
    issued: int = 0
    is_peer_failure: bool = field(default=False, name="gave_up")
    finding: Verdict | None = None


class StoredRank(Struct):
    """All of a `RankLog` but its records, which `RunFile` holds for all ranks together."""

    rank: int
    status: Status = Status.STARTING
    host: str = ""
    forgotten: dict[str, int] = {}
    meetings: list[Meeting] = []
    sources: dict[int, int] = {}
    unwaited: set[int] = set()
    waited_at: dict[int, int] = {}
    written_early: set[int] = set()
    synced: int = 0
    abandoned: set[int] = set()
    dropped: set[int] = set()
    destroyed: dict[str, Stack] = {}
    unused_parameters: tuple[str, ...] = ()
    steps: int | None = None
    race: Race | None = None
    peak_gpu_bytes: int | None = None
    skipped_assertion: Stack = ()
    ddp: DDPSetup | None = None
    injected: list[str] = []
    killed_on_purpose: bool | None = None  # The first release said so only in `injected`.
    threads: tuple[ThreadState, ...] = ()
    still: bool = False
    provides: tuple[Resource, ...] = ()
    private_store: str | None = None
    queue: GpuQueue = field(default_factory=GpuQueue)
    streams_unseen: str | None = None
    unrecorded: str | None = None
    unfinished: tuple[int, ...] = ()
    unstarted: tuple[int, ...] = ()
    starts_unknown: bool = False
    cards: list[CardUse] = []
    unrecorded_children: bool = False
    silent: bool = False
    held: int | None = None
    failure: StoredFailure | None = None
    pending_exception: StoredFailure | None = field(default=None, name="earlier")
    caught: list[Caught] = []
    exit_code: int | None = None
    exit_stack: Stack = ()
    stdout: str = ""
    stderr: str = ""
    environment: dict[str, str] = {}
    files: dict[str, str] = {}


class StoredHistory(Struct):
    replica_set: ReplicaSet = field(name="roster")
    apart: Snapshots = {}
    apart_before: Snapshots = {}
    rejoined: Moment | None = None
    start: Snapshot | None = None
    last: Snapshots = {}
    settled: Snapshots = {}
    equal_after: int = 0
    unwrapped: Snapshots = {}
    ends: Snapshots = {}
    reunions: Reunions = field(default_factory=Reunions)
    has_changed: bool = False
    had_rate: bool = False
    overflows: Snapshots = {}


class StoredRun(Struct):
    """All of a `Run` but its `evidence`. Only recorded runs are kept, and those lack nothing."""

    ranks: list[StoredRank]
    groups: dict[str, Group] = {}
    backend: str = "gloo"
    size: int = 0
    ending: Ending = Ending.FINISHED
    ending_seconds: float | None = None  # The first release had them in `timeout`.
    timeout: float = 0
    seed: int = 0
    unchecked: frozenset[Kind] = frozenset()
    reused: bool = False
    strict: bool = False
    virtual: bool = False
    gloo_by_default: bool = False
    weightless: bool = False
    replicas: dict[str, StoredHistory] = {}
    parity: Comparison | None = None


class Header(Struct):
    format: str
    version: int


class RunFile(Header):
    """The whole file. A training loop repeats its records, so each is stored only once."""

    name: str
    run: StoredRun
    records: list[Collective]
    # For each rank, its records in order, as indices into `records`.
    sequences: list[list[Annotated[int, msgspec.Meta(ge=0)]]]


def store(header: Header, name: str, run: Run) -> RunFile:
    records: list[Collective] = []
    indices: dict[int, int] = {}  # By a record's identity, which is faster than its hash.
    sequences = []
    for log in run.ranks:
        for record in log.records:
            if id(record) not in indices:
                indices[id(record)] = len(records)
                records.append(record)
        sequences.append([indices[id(record)] for record in log.records])

    ranks = [_copy(log, StoredRank) for log in run.ranks]
    replicas = {key: _copy(history, StoredHistory) for key, history in run.replicas.items()}
    stored = _copy(run, StoredRun, ranks=ranks, replicas=replicas)
    return RunFile(header.format, header.version, name, stored, records, sequences)


def restore(file: RunFile) -> Run:
    """Raise `ValueError` or `IndexError` if the sequences do not fit the ranks and the records."""
    ranks = []
    for stored, sequence in zip(file.run.ranks, file.sequences, strict=True):
        records = [file.records[index] for index in sequence]
        if stored.killed_on_purpose is None:
            kills = (fault.startswith("faults.kill") for fault in stored.injected)
            stored.killed_on_purpose = any(kills)
        ranks.append(_copy(stored, RankLog, records=records))
    if file.run.ending_seconds is None:
        has_timed_out = file.run.ending in (Ending.TIMEOUT, Ending.DEADLINE)
        file.run.ending_seconds = file.run.timeout if has_timed_out else 0
    replicas = {key: _copy(stored, History) for key, stored in file.run.replicas.items()}
    return _copy(file.run, Run, ranks=ranks, replicas=replicas)


def field_names(kind: Any) -> set[str]:
    if dataclasses.is_dataclass(kind):
        return {each.name for each in dataclasses.fields(kind)}
    return set(kind.__struct_fields__)


def _copy(source: object, kind: type[T], **values: object) -> T:
    """Make a `kind` from `values`, and from the other fields that it shares with `source`."""
    shared = field_names(kind) & field_names(type(source))
    for name in shared - values.keys():
        value = getattr(source, name)
        if isinstance(value, Failure):
            value = _copy(value, StoredFailure)
        elif isinstance(value, StoredFailure):
            value = _copy(value, Failure)
        values[name] = value
    return kind(**values)
