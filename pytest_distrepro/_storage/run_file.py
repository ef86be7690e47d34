"""Writes and reads `run.json`, in which `--dist-artifacts` and `distrepro watch` keep a run."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator

import msgspec

from .._model.errors import InputError
from .._model.run import RankLog, Run, Status
from .run_schema import Header, RunFile, restore, store

FILE_NAME = "run.json"
FORMAT = "pytest-distrepro run"
VERSION = 1


def encode(name: str, run: Run) -> bytes:
    data = msgspec.to_builtins(store(Header(FORMAT, VERSION), name, run))
    # A file name that is not UTF-8 holds surrogates, which msgspec neither writes nor reads.
    return json.dumps(data, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def decode(data: bytes) -> tuple[str, Run]:
    """Return the test's name and its run.

    The header is read first and by itself, so that a file of a newer version is refused as that,
    and not as damaged.
    """
    try:
        header = msgspec.json.decode(data, type=Header)
        if header.format != FORMAT:
            raise InputError(f"not an artifact: its format is {header.format!r}")
        if header.version != VERSION:
            raise InputError(f"artifact version {header.version} needs a newer pytest-distrepro")
        file = msgspec.json.decode(data, type=RunFile)
        return file.name, restore(file)
    except (msgspec.DecodeError, ValueError, IndexError) as error:
        raise InputError(f"damaged artifact: {error}") from None
    except RecursionError:
        raise InputError("damaged artifact: it is nested too deeply") from None


def decode_checked(data: bytes) -> tuple[str, Run]:
    """Decode a user's file, and check the references in it that the rules follow blindly."""
    name, run = decode(data)
    for flaw in _flaws(run):
        raise InputError(f"damaged artifact: {flaw}")
    return name, run


def _flaws(run: Run) -> Iterator[str]:
    """Yield what is wrong with a run's references, in words that follow "damaged artifact"."""
    count = 1 if run.simulated else run.size
    is_in_order = all(log.rank == position for position, log in enumerate(run.ranks))
    if len(run.ranks) != count or not is_in_order:
        yield f"it does not list the ranks of a world of {run.size}, in order"
    if not run.ranks:
        yield "it has no ranks"
    for name, group in run.groups.items():
        has_strangers = group.paired and _any_outside(group.ranks, run.size)
        if name != group.name or not group.ranks or has_strangers:
            yield f"group {name!r} is misnamed, empty or has ranks outside the world"
    for log in run.ranks:
        for flaw in _flaws_of_rank(run, log):
            yield f"rank {log.rank} {flaw}"


def _flaws_of_rank(run: Run, log: RankLog) -> Iterator[str]:
    """Yield what is wrong with one rank's log, in words that follow "rank N".

    Each check relies on those before it, so only the first flaw may be asked for.
    """
    if log.status is Status.UNHEARD:
        yield "was never heard from, which a live run rules out"

    records = {id(record): record for record in log.records}.values()
    groups = set(log.forgotten)
    groups.update(record.group for record in records)
    for name in groups:
        if name not in run.groups:
            yield f"uses the unknown group {name!r}"
        elif run.groups[name].paired and log.rank not in run.groups[name].ranks:
            yield f"uses group {name!r}, and is not in it"

    named_ranks: list[int | None] = list(log.sources.values())
    for record in records:
        if record.splits and len(record.splits.sent) != len(record.splits.received):
            yield "has unequal lists of splits"
        if run.groups[record.group].paired:
            named_ranks.append(record.peer)
    for meeting in log.meetings:
        named_ranks += meeting.ranks
    if _any_outside(named_ranks, run.size):
        yield "names a rank outside the world"

    indices = [*log.waits_in, *log.sources, *log.unwaited, *log.written_early, *log.dropped]
    if _any_outside(indices, len(log.records)):
        yield "refers to a record that it does not have"
    if not all(run.groups[log.records[index].group].paired for index in log.waits_in):
        yield "waits in a group that has no other real ranks"
    if _any_outside((thread.meeting for thread in log.threads), len(log.meetings)):
        yield "refers to a meeting that it does not have"


def _any_outside(numbers: Iterable[int | None], count: int) -> bool:
    return any(number is not None and not 0 <= number < count for number in numbers)
