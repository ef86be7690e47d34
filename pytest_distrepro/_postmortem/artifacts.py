"""Reads a kept `run.json`, and checks the references in it that the analysis follows blindly."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from .._model import artifact
from .._model.errors import InputError
from .._model.run import RankLog, Run, Status
from .files import Source


def read_artifact(source: Source) -> tuple[str, Run]:
    data = source.document()
    try:
        name, run = artifact.decode(data)
    except InputError as error:
        raise InputError(f"{source.name}: {error}") from None
    except RecursionError:
        raise InputError(f"{source.name}: damaged artifact: it is nested too deeply") from None
    if flaw := next(_flaws(run), None):
        raise InputError(f"{source.name}: damaged artifact: {flaw}")
    return name, run


def _outside(numbers: Iterable[int | None], count: int) -> bool:
    return any(number is not None and not 0 <= number < count for number in numbers)


def _flaws(run: Run) -> Iterator[str]:
    expected = 1 if run.simulated else run.size
    if len(run.ranks) != expected or any(log.rank != n for n, log in enumerate(run.ranks)):
        yield f"it does not list the ranks of a world of {run.size}, in order"
    if not run.ranks:
        yield "it has no ranks"
    for name, group in run.groups.items():
        if (
            name != group.name
            or not group.ranks
            or (group.paired and _outside(group.ranks, run.size))
        ):
            yield f"group {name!r} is misnamed, empty or has ranks outside the world"
    for log in run.ranks:
        yield from (f"rank {log.rank} {flaw}" for flaw in _rank_flaws(run, log))


def _rank_flaws(run: Run, log: RankLog) -> Iterator[str]:
    if log.status is Status.UNHEARD:
        yield "was never heard from, which a live run rules out"
    records = {id(record): record for record in log.records}.values()
    for name in {*log.forgotten, *(record.group for record in records)}:
        if name not in run.groups:
            yield f"uses the unknown group {name!r}"
        elif run.groups[name].paired and log.rank not in run.groups[name].ranks:
            yield f"uses group {name!r}, and is not in it"
    for record in records:
        if record.splits and len(record.splits.sent) != len(record.splits.received):
            yield "has unequal lists of splits"
    peers = [record.peer for record in records if run.groups[record.group].paired]
    met = [rank for meeting in log.meetings for rank in meeting.ranks]
    if _outside([*peers, *met, *log.sources.values()], run.size):
        yield "names a rank outside the world"
    waited = log.waits_in
    if _outside([*waited, *log.sources, *log.unwaited, *log.dropped], len(log.records)):
        yield "refers to a record that it does not have"
    if not all(run.groups[log.records[index].group].paired for index in waited):
        yield "waits in a group that has no other real ranks"
    if _outside((thread.meeting for thread in log.threads), len(log.meetings)):
        yield "refers to a meeting that it does not have"
