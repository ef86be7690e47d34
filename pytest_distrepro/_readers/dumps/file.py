"""Loads one flight-recorder dump, pickle or JSON, as plain data."""

from __future__ import annotations

import gc
import io
import math
import pickle
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Annotated, Any, NoReturn

import msgspec
import psutil

from ..._model.errors import InputError
from ..._model.records import DEFAULT_GROUP, TRANSFERS, UNKNOWN_OP, Collective, Frame, Stack
from ..calls import call, plain_dtype, plain_op, users_stack
from ..files import Source

_PEER = re.compile(r"(?:->|<-)(\d{1,9})$")

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
_Shapes = tuple[Annotated[tuple[_Count, ...], msgspec.Meta(max_length=64)], ...]


class _Entry(msgspec.Struct, gc=False):
    profiling_name: str = ""
    record_id: int = 0
    pg_id: int = 0
    process_group: tuple[str, str] | str | None = None
    collective_seq_id: _Count | None = None
    seq_id: _Count = 0  # Before torch 2.4.
    input_sizes: _Shapes = ()
    output_sizes: _Shapes = ()
    input_dtypes: tuple[str, ...] = ()
    output_dtypes: tuple[str, ...] = ()
    state: str = ""
    retired: bool = False
    time_created_ns: int = 0
    time_discovered_completed_ns: int | None = None
    timeout_ms: int = 0
    frames: Any = ()  # Checked once for each distinct stack.


class _Frame(msgspec.Struct):
    filename: str
    line: int
    name: str = ""


class _GroupConfig(msgspec.Struct):
    ranks: str | list[int] = "[]"


class _GroupStatus(msgspec.Struct):
    last_enqueued_collective: int = -1


class _File(msgspec.Struct):
    version: str
    entries: list[_Entry] = []
    pg_config: dict[str, _GroupConfig] = {}
    pg_status: dict[str, _GroupStatus] = {}
    comm_lib_version: str = ""
    nccl_version: str = ""


@dataclass
class Dump:
    """A rank's calls in order. Transfers have no number, and their peers count within the group."""

    name: str
    records: list[Collective] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    unfinished: set[int] = field(default_factory=set)
    batches: dict[int, int] = field(default_factory=dict)  # From a transfer to its batch's first.
    members: dict[str, tuple[int, ...]] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    whole: bool = True
    issued: int | None = None  # In the default group, by the dump's summary.
    backend: str = ""
    library: str = ""
    has_stacks: bool = False


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to code ({module}.{name}), and a dump is data")


@contextmanager
def _frugal(size: int) -> Iterator[None]:
    """Caps memory: five damaged bytes of a pickle can ask for a table of many gigabytes."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    cap = psutil.Process().memory_info().vms + (1 << 28) + 50 * size
    collecting = gc.isenabled()
    gc.disable()  # Else the collector walks the growing dump again and again.
    with suppress(ValueError, OSError):  # A lower limit is set, or the system has none.
        resource.setrlimit(resource.RLIMIT_AS, (cap, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
        if collecting:
            gc.enable()


@lru_cache(4096)
def _members(listed: str) -> tuple[int, ...]:
    return tuple(msgspec.json.decode(listed, type=list[_Count]))


class DumpLoader:
    """Ranks mostly make the same calls, so all dumps share one record for each distinct call."""

    def __init__(self) -> None:
        self._records: dict[tuple[object, ...], Collective] = {}
        self._stacks: dict[Stack, Stack] = {}

    def load(self, source: Source) -> Dump:
        data = source.document()
        try:
            with _frugal(len(data)):
                return self.parse(source.name, data, pickled=source.is_pickle)
        except Exception as error:  # A damaged pickle can raise nearly anything.
            why = " ".join(str(error).split())[:200] or type(error).__name__
        raise InputError(f"{source.name} is not a readable flight-recorder dump: {why}")

    def parse(self, name: str, data: bytes, *, pickled: bool) -> Dump:
        file = _decoded(data, pickled)
        dump = Dump(name, library=file.comm_lib_version or file.nccl_version)
        for group, config in file.pg_config.items():
            ranks = _members(config.ranks) if isinstance(config.ranks, str) else tuple(config.ranks)
            if group and ranks:  # gloo files every group under the empty name.
                dump.members[group_name(group)] = ranks
        if status := file.pg_status.get("0"):
            dump.issued = max(0, status.last_enqueued_collective)
        entries = file.entries
        dump.whole = entries[-1].record_id < len(entries) if entries else not file.pg_status
        dump.backend = entries[0].profiling_name.rpartition(":")[0] if entries else ""
        dump.has_stacks = any(entry.frames for entry in entries[:1])
        stacks: dict[tuple[int, ...], Stack] = {}
        open_calls: dict[str, list[int]] = {}  # By group: what a "coalesced" entry would close.
        latest: dict[str, int] = {}
        watched = any(entry.retired for entry in entries)
        records, numbers = dump.records, dump.numbers
        for entry in entries:
            frames = tuple(map(id, entry.frames))  # A pickle holds each distinct frame once.
            if (stack := stacks.get(frames)) is None:
                stack = stacks[frames] = self._stack(entry.frames)
            record = self._record(entry, stack)
            group = record.group
            if group not in dump.labels:
                dump.labels[group] = _group_of(entry)[1]
            number = entry.seq_id if entry.collective_seq_id is None else entry.collective_seq_id
            finished = entry.retired or entry.state == "completed"
            if (end := entry.time_discovered_completed_ns) and watched and entry.timeout_ms:
                # Aborting a communicator ends its kernels, which then look as if they completed.
                finished = end - entry.time_created_ns < entry.timeout_ms * 1_000_000
            if not entry.input_sizes and entry.profiling_name.endswith("coalesced"):
                _close_batch(dump, open_calls.pop(group, []), entry, finished)
                continue
            if record.op not in TRANSFERS:
                if group in latest and numbers[latest[group]] == number:
                    # The parts of a coalesced collective share a number, and may be uneven.
                    records[latest[group]] = Collective(UNKNOWN_OP, group, stack=stack)
                    continue
                latest[group] = len(records)
                open_calls.pop(group, None)
            if not finished:
                dump.unfinished.add(len(records))
                open_calls.setdefault(group, []).append(len(records))
            records.append(record)
            numbers.append(number)
        return dump

    def _stack(self, frames: Any) -> Stack:
        checked = msgspec.convert(frames, list[_Frame])
        stack = users_stack(Frame(frame.filename, frame.line, frame.name) for frame in checked)
        return self._stacks.setdefault(stack, stack)

    def _record(self, entry: _Entry, stack: Stack) -> Collective:
        key = (
            entry.profiling_name,
            entry.process_group or entry.pg_id,
            entry.input_sizes,
            entry.output_sizes,
            entry.input_dtypes or entry.output_dtypes,
            id(stack),
        )
        if (record := self._records.get(key)) is None:
            record = self._records[key] = _record(entry, stack)
        return record


def _decoded(data: bytes, pickled: bool) -> _File:
    if pickled:
        # With a stream that it can peek into, the unpickler is three times as fast.
        stream = io.BufferedReader(io.BytesIO(data), buffer_size=1 << 20)
        return msgspec.convert(_DataUnpickler(stream).load(), _File, strict=False)
    return msgspec.json.decode(data, type=_File, strict=False)


def group_name(torchs: str) -> str:
    return DEFAULT_GROUP if torchs == "0" else torchs


def _group_of(entry: _Entry) -> tuple[str, str]:
    """A group's name and label. `pg_id` is counted by each rank, so it is the last resort."""
    group = entry.process_group or str(entry.pg_id)
    name, label = (group, "") if isinstance(group, str) else group
    if group_name(name) == DEFAULT_GROUP or label == "default_pg":
        return DEFAULT_GROUP, ""
    return name, "" if label == "undefined" else label


def _record(entry: _Entry, stack: Stack) -> Collective:
    op = plain_op(entry.profiling_name)
    numel_in, numel_out = (
        sum(map(math.prod, shapes)) if shapes else None
        for shapes in (entry.input_sizes, entry.output_sizes)
    )
    if op in TRANSFERS:
        numel_in = numel_out = numel_out if numel_in is None else numel_in
    elif op == "scatter" and not entry.profiling_name.startswith("gloo"):
        numel_in = numel_out = None  # Which is the root's depends on the version.
    elif entry.profiling_name.endswith(("_v", "_oop")):
        numel_in = numel_out = None  # Each rank has a size of its own.
    dtype = next(iter(entry.input_dtypes or entry.output_dtypes), None)
    dtype = dtype and plain_dtype(dtype)
    record = call(op, _group_of(entry)[0], (numel_in, numel_out), dtype, stack)
    if op in TRANSFERS and (peer := _PEER.search(entry.profiling_name)):
        return replace(record, peer=int(peer[1]))
    return record


def _close_batch(dump: Dump, calls: list[int], closing: _Entry, finished: bool) -> None:
    """The calls of a batch stay "scheduled" for ever: only the entry after them has its state."""
    if transfers := [index for index in calls if dump.records[index].op in TRANSFERS]:
        calls = transfers
        dump.batches.update(dict.fromkeys(calls, calls[0]))
    elif calls and (op := plain_op(closing.profiling_name)) != UNKNOWN_OP:
        parts = dump.records[calls[0]]
        dump.records[calls[0]] = Collective(op, parts.group, stack=parts.stack)
    if finished:
        dump.unfinished.difference_update(calls)
