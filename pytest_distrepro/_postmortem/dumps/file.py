"""Loads one flight-recorder dump, pickle or JSON, as plain data.

The structs here have the fields of torch's format that are read. A dump may come from anyone, so a
pickle can neither run code nor take unbounded memory.
"""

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
from operator import itemgetter
from typing import Annotated, Any, NoReturn

import msgspec
import psutil

from ..._model import backends
from ..._model.errors import InputError
from ..._model.records import DEFAULT_GROUP, TRANSFERS, UNKNOWN_OP, Collective, Frame, Stack
from ..calls import call, plain_dtype, plain_op, users_stack
from ..files import InputFile

_PEER = re.compile(r"(?:->|<-)(\d{1,9})$")

# Reading stacks takes longer than all the rest, so a large job's are read only where it ended.
_LARGE_JOB = 64
_RECENT_ENTRIES = 64
_CALL_FIELDS = itemgetter(
    "profiling_name", "process_group", "input_sizes", "output_sizes", "input_dtypes"
)

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
_Shapes = tuple[Annotated[tuple[_Count, ...], msgspec.Meta(max_length=64)], ...]


class _DumpedCall(msgspec.Struct, gc=False, frozen=True):
    """The fields of an entry that say which call it is, and so repeat in a training loop."""

    profiling_name: str = ""
    pg_id: int = 0
    process_group: tuple[str, str] | str | None = None
    input_sizes: _Shapes = ()
    output_sizes: _Shapes = ()
    input_dtypes: tuple[str, ...] = ()
    output_dtypes: tuple[str, ...] = ()


class _DumpedEntry(_DumpedCall, gc=False, frozen=True):
    record_id: int = 0
    collective_seq_id: _Count | None = None
    seq_id: _Count = 0  # Before torch 2.4.
    p2p_seq_id: int = 0
    state: str = ""
    retired: bool = False
    time_created_ns: int = 0
    time_discovered_completed_ns: int | None = None
    timeout_ms: int = 0
    frames: Any = ()  # Checked once for each distinct stack.

    @property
    def timed_out(self) -> bool:
        """Whether the call ran into its timeout.

        Aborting a communicator ends its kernels, which then look as if they had completed.
        """
        end = self.time_discovered_completed_ns
        timeout = self.timeout_ms * 1_000_000
        return bool(end and timeout and end - self.time_created_ns >= timeout)


class _DumpedFrame(msgspec.Struct):
    filename: str
    line: int
    name: str = ""


class _GroupConfig(msgspec.Struct):
    ranks: str | list[int] = "[]"


class _GroupStatus(msgspec.Struct):
    last_enqueued_collective: int = -1


class _DumpFile(msgspec.Struct):
    version: str
    entries: list[Any] = []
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
    started: set[int] = field(default_factory=set)  # Only with TORCH_NCCL_ENABLE_TIMING.
    batches: dict[int, int] = field(default_factory=dict)  # From a transfer to its batch's first.
    members: dict[str, tuple[int, ...]] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    whole: bool = True  # The ring buffer has not wrapped, so it goes back to the first call.
    distinct: dict[int, Collective] = field(default_factory=dict)  # Its records, by identity.
    # The rank numbers its groups, and sums each up as the number of its last call, of any kind.
    ids: dict[str, int] = field(default_factory=dict)
    summary: dict[int, int] = field(default_factory=dict)
    mixed: set[str] = field(default_factory=set)  # The groups that have carried transfers.
    backend: str = ""
    library: str = ""
    has_stacks: bool = False


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to code ({module}.{name}), and a dump is data")


@contextmanager
def _limited_memory(size: int) -> Iterator[None]:
    """Cap the memory while a dump is loaded.

    Five damaged bytes of a pickle can ask for a table of many gigabytes.
    """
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
    """Loads a job's dumps. Ranks mostly make the same calls, so all share one record for each."""

    def __init__(self) -> None:
        self._records: dict[tuple[object, ...], Collective] = {}
        self._stacks: dict[Stack, Stack] = {}
        # The old entries of the latest dump: their calls, their records, and each distinct record.
        self._last_old: tuple[list[object], list[Collective], dict[_DumpedCall, Collective]] = (
            [],
            [],
            {},
        )

    def load(self, source: InputFile) -> Dump:
        data = source.document()
        try:
            with _limited_memory(len(data)):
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
        for key, status in file.pg_status.items():
            if key.isdecimal():
                dump.summary[int(key)] = max(0, status.last_enqueued_collective)
        large = max(map(len, dump.members.values()), default=0) > _LARGE_JOB
        old = self._take_old(dump, file.entries) if large else 0
        entries = msgspec.convert(file.entries[old:], list[_DumpedEntry], strict=False)
        if entries:
            # torch numbers the entries from 0, so a higher number shows that some were dropped.
            dump.whole = entries[-1].record_id < len(file.entries)
            dump.backend = entries[0].profiling_name.rpartition(":")[0]
            dump.has_stacks = bool(entries[0].frames)
        else:
            dump.whole = not file.pg_status
        self._take(dump, entries)
        return dump

    def _take_old(self, dump: Dump, entries: list[Any]) -> int:
        """Add in bulk the entries that ended long before the dump, and return how many they are."""
        try:
            retired = [*map(itemgetter("retired"), entries), False]
            old = entries[: max(0, retired.index(False) - _RECENT_ENTRIES)]
            numbers = msgspec.convert([*map(itemgetter("collective_seq_id"), old)], list[_Count])
            calls: list[object] = [*map(_CALL_FIELDS, old)]
        except KeyError:  # An older format.
            return 0
        if not old or msgspec.convert(old[-1], _DumpedEntry, strict=False).timed_out:
            return 0
        if calls != self._last_old[0]:  # Most ranks have made the very same calls as the last.
            checked = msgspec.convert(old, list[_DumpedCall], strict=False)
            distinct = {each: self._record(each, ()) for each in set(checked)}
            self._last_old = calls, [*map(distinct.__getitem__, checked)], distinct
        _, records, distinct = self._last_old
        if any(map(_closes_batch, distinct)):
            return 0
        dump.records += records
        dump.numbers += numbers
        for each, record in distinct.items():
            dump.labels[record.group] = _group_of(each)[1]
            dump.distinct[id(record)] = record
        return len(old)

    def _take(self, dump: Dump, entries: list[_DumpedEntry]) -> None:
        """Add entries one by one, with their stacks and their states."""
        stacks: dict[tuple[int, ...], Stack] = {}
        open_calls: dict[str, list[int]] = {}  # By group: what a "coalesced" entry would close.
        latest: dict[str, int] = {}
        records, numbers = dump.records, dump.numbers
        first = len(records)
        backend = backends.named(dump.backend)
        # Only a watchdog retires entries, and without one the times of completion mean nothing.
        has_watchdog = bool(first) or any(entry.retired for entry in entries)
        for entry in entries:
            frames = tuple(map(id, entry.frames))  # A pickle holds each distinct frame once.
            if (stack := stacks.get(frames)) is None:
                stack = stacks[frames] = self._stack(entry.frames)
            record = self._record(entry, stack)
            group = record.group

            if group not in dump.ids:
                dump.labels[group] = _group_of(entry)[1]
                dump.ids[group] = entry.pg_id
            if entry.p2p_seq_id:
                dump.mixed.add(group)
            number = entry.seq_id if entry.collective_seq_id is None else entry.collective_seq_id

            finished = entry.retired or entry.state == "completed"
            if entry.time_discovered_completed_ns and has_watchdog and entry.timeout_ms:
                finished = not entry.timed_out
            if record.op in TRANSFERS and not backend.dumps_transfers:
                finished = True  # It is left out later, so it must not be what the rank waits in.

            if _closes_batch(entry):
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
                if entry.state == "started":
                    dump.started.add(len(records))
                open_calls.setdefault(group, []).append(len(records))
                if not backend.dumps_batches and _is_in_batch(entry, record):
                    _join_batch(dump, record)
            records.append(record)
            numbers.append(number)
        dump.distinct.update((id(record), record) for record in records[first:])
        dump.mixed.update(each.group for each in dump.distinct.values() if each.op in TRANSFERS)

    def _stack(self, frames: Any) -> Stack:
        checked = msgspec.convert(frames, list[_DumpedFrame])
        stack = users_stack(Frame(frame.filename, frame.line, frame.name) for frame in checked)
        return self._stacks.setdefault(stack, stack)

    def _record(self, entry: _DumpedCall, stack: Stack) -> Collective:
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


def _decoded(data: bytes, pickled: bool) -> _DumpFile:
    if pickled:
        # As one frame it is read at once, which is three times as fast as opcode by opcode.
        stream = io.BytesIO(pickle.FRAME + len(data).to_bytes(8, "little") + data)
        return msgspec.convert(_DataUnpickler(stream).load(), _DumpFile, strict=False)
    return msgspec.json.decode(data, type=_DumpFile, strict=False)


def group_name(name: str) -> str:
    return DEFAULT_GROUP if name == "0" else name


def _group_of(entry: _DumpedCall) -> tuple[str, str]:
    """Return the name and the label of an entry's group.

    `pg_id` is counted by each rank, so it is the last resort.
    """
    group = entry.process_group or str(entry.pg_id)
    if isinstance(group, str):
        name, label = group, ""
    else:
        name, label = group
    if group_name(name) == DEFAULT_GROUP or label == "default_pg":
        return DEFAULT_GROUP, ""
    if label == "undefined":
        return name, ""
    return name, label


def _numel(shapes: _Shapes) -> int | None:
    """Return how many elements the tensors have in all, or None if the entry lists no tensor."""
    if not shapes:
        return None
    return sum(map(math.prod, shapes))


def _record(entry: _DumpedCall, stack: Stack) -> Collective:
    op = plain_op(entry.profiling_name)
    numel_in = _numel(entry.input_sizes)
    numel_out = _numel(entry.output_sizes)
    if op in TRANSFERS:  # It has one tensor, which may be listed on either side.
        if numel_in is None:
            numel_in = numel_out
        numel_out = numel_in
    elif op == "scatter" and not entry.profiling_name.startswith("gloo"):
        numel_in = numel_out = None  # Which is the root's depends on the version.
    elif entry.profiling_name.endswith(("_v", "_oop")) or _has_uneven_parts(entry):
        numel_in = numel_out = None  # Each rank has a size of its own.
    dtype = None
    if dtypes := entry.input_dtypes or entry.output_dtypes:
        dtype = plain_dtype(dtypes[0])
    record = call(op, _group_of(entry)[0], (numel_in, numel_out), dtype, stack)
    if op in TRANSFERS and (peer := _PEER.search(entry.profiling_name)):
        return replace(record, peer=int(peer[1]))
    return record


def _has_uneven_parts(entry: _DumpedCall) -> bool:
    """Return whether this gathers or scatters a list of tensors whose sizes differ."""
    takes_list = entry.profiling_name.endswith((":all_gather", ":reduce_scatter"))
    return takes_list and max(len(set(entry.input_sizes)), len(set(entry.output_sizes))) > 1


def _is_in_batch(entry: _DumpedEntry, record: Collective) -> bool:
    functions = (frame.get("name") for frame in entry.frames)
    return record.op in TRANSFERS and "batch_isend_irecv" in functions


def _join_batch(dump: Dump, record: Collective) -> None:
    """Put the transfer that comes next into the batch of the last one, if one line issued both."""
    position = len(dump.records)
    dump.batches[position] = position
    if position - 1 in dump.batches:
        last = dump.records[-1]
        if (last.group, last.stack) == (record.group, record.stack):
            dump.batches[position] = dump.batches[position - 1]


def _closes_batch(entry: _DumpedCall) -> bool:
    return not entry.input_sizes and entry.profiling_name.endswith("coalesced")


def _close_batch(dump: Dump, calls: list[int], closing: _DumpedEntry, finished: bool) -> None:
    """Apply the entry that ends a batch to the calls in it.

    Those stay "scheduled" for ever, and only this entry has their state.
    """
    if transfers := [index for index in calls if dump.records[index].op in TRANSFERS]:
        calls = transfers
        dump.batches.update(dict.fromkeys(calls, calls[0]))
    elif calls and (op := plain_op(closing.profiling_name)) != UNKNOWN_OP:
        parts = dump.records[calls[0]]
        dump.records[calls[0]] = Collective(op, parts.group, stack=parts.stack)
    if finished:
        dump.unfinished.difference_update(calls)
    elif closing.state == "started":
        dump.started.update(calls)
