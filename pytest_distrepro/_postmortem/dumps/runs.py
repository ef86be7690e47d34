"""Sorts flight-recorder dumps into runs, and joins each run's dumps into records."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ..._model import backends
from ..._model.errors import InputError
from ..._model.findings import Caveat, Remark
from ..._model.records import DEFAULT_GROUP, TRANSFERS, Collective, Group
from ..._model.run import Ending, Evidence, RankLog, Run, Status
from ..._model.text import ranks_text, shortened
from ..calls import CallHistory, implied_size, world_size
from ..files import InputFile
from .file import Dump, DumpLoader
from .moments import compare_moments
from .summaries import add_summaries

_RANK_IN_NAME = (re.compile(r"(.*rank[_-]?)(\d{1,9})(?!\d)"), re.compile(r"(.*\D|)(\d{1,9})\D*$"))
_SUFFIXES = ("", ".json", ".pkl", ".pickle")


class Dumps:
    """Collects dumps, and sorts them into jobs by the names of their files.

    A dump does not say whose it is. torch puts the rank at the end of the file's name, and files
    that are alike up to there form a *series*.
    """

    def __init__(self) -> None:
        self._series: dict[str, dict[int | None, Dump | InputError]] = {}
        self._strangers: list[str] = []

    def add(self, source: InputFile, loader: DumpLoader) -> None:
        if not source.mentions_dump_keys:
            self._strangers.append(source.name)
            return
        series, rank = _series_and_rank(source.name)
        dump: Dump | InputError
        try:
            dump = loader.load(source)
        except InputError as error:
            dump = error
        dumps = self._series.setdefault(series, {})
        # Of a rank's pickle and its JSON, only the pickle has stacks.
        if not isinstance(dumps.get(rank), Dump) or (isinstance(dump, Dump) and dump.has_stacks):
            dumps[rank] = dump

    def add_blank(self, name: str) -> None:
        """Note a file with nothing of use in it. In a series, it is a dump that was cut short."""
        series, rank = _series_and_rank(name)
        if series in self._series and rank is not None and Path(name).suffix in _SUFFIXES:
            error = InputError(f"{name} is empty, or not a flight-recorder dump")
            self._series[series].setdefault(rank, error)

    def damage(self) -> str:
        """Return why a file that looked like a dump was passed over, if one was."""
        if not self._strangers:
            return ""
        return f"{self._strangers[0]} is a pickle, but no flight-recorder dump"

    def runs(self, given_size: int | None) -> Iterator[tuple[str, Run]]:
        """Yield a name and a run for each job.

        Each node may have a folder of its own, so a series continues the job before it unless the
        two have a rank in common.
        """
        jobs: list[tuple[list[str], dict[int | None, Dump | InputError]]] = []
        for series, dumps in self._series.items():
            if not jobs or not jobs[-1][1].keys().isdisjoint(dumps):
                jobs.append(([], {}))
            names, job_dumps = jobs[-1]
            names.append(series if None in dumps else f"{series}*")
            job_dumps.update(dumps)
        for names, dumps in jobs:
            yield shortened(names), _job(dumps, given_size)


def _series_and_rank(name: str) -> tuple[str, int | None]:
    """Return the part of a file's name before the rank, and the rank."""
    path = Path(name.removesuffix(".bz2"))
    for pattern in _RANK_IN_NAME:
        if found := pattern.match(path.name):
            return str(path.parent / f"{found[1]}*")[:-1], int(found[2])
    if found := _RANK_IN_NAME[0].match(str(path.parent)):
        return found[1], int(found[2])
    return name, None


def _job(files: Mapping[int | None, Dump | InputError], given_size: int | None) -> Run:
    """Join the dumps of one job into a run.

    `files` has each rank's dump, or the error that reading it gave. A damaged dump is only a remark
    if the others show a rank waiting. If they do not, its error is raised, so that the job is not
    taken to be healthy.
    """
    damage: list[InputError] = []
    dumps: dict[int, Dump] = {}
    for file_rank, content in files.items():
        if isinstance(content, Dump):
            dumps[file_rank or 0] = content
        else:
            damage.append(content)
    if not dumps:
        raise damage[0]
    if len(files) > 1 and isinstance(nameless := files.get(None), Dump):
        raise InputError(f"{nameless.name} does not say whose dump it is: end its name in the rank")
    if not any(dump.records for dump in dumps.values()):
        raise InputError(
            f"{next(iter(dumps.values())).name} has no entries:"
            " set TORCH_FR_BUFFER_SIZE=2000 before the job starts"
        )

    run = Run([], ending=Ending.POSTMORTEM, evidence=Evidence("dump", anonymous=None in files))
    run.backend = _backend_of(dumps)
    if versions := sorted({dump.library for dump in dumps.values()} - {""}):
        run.evidence.environment[run.backend] = shortened(versions)
    run.evidence.whole = {rank for rank, dump in dumps.items() if dump.whole}
    if run.evidence.anonymous:
        dumps[0].members.clear()
    _tell_namesakes_apart(dumps)
    _find_groups(run, dumps, max(rank or 0 for rank in files) + 1, given_size)

    aligned = len(run.evidence.whole) == len(dumps)
    histories = {rank: _history(run, rank, dump, aligned) for rank, dump in dumps.items()}
    if run.semantics.dumps_last_number:
        add_summaries(run, dumps, histories)
    if any(dump.started for dump in dumps.values()):
        waiting = run.evidence.unfinished
        run.evidence.unstarted = {rank for rank in waiting if not dumps[rank].started}
        run.evidence.shows_starts = not run.evidence.unstarted
    for rank in range(run.size):
        if rank in histories:
            run.ranks.append(histories[rank].log)
        else:
            run.ranks.append(RankLog(rank, Status.UNHEARD))
    compare_moments(run, histories)

    for error in damage[:3]:
        run.evidence.remarks.append(Remark(Caveat.DUMP_DAMAGED, values=(error,)))
    if damage and not any(log.threads for log in run.ranks):
        raise damage[0]  # It might have been the one with the fault.
    lacking = set(range(run.size)) - {rank or 0 for rank in files}
    if lacking and not run.evidence.anonymous:
        run.evidence.remarks.append(Remark(Caveat.DUMP_MISSING, tuple(sorted(lacking))))
    return run


def _backend_of(dumps: Mapping[int, Dump]) -> str:
    for dump in dumps.values():
        if dump.backend:
            return dump.backend
    return backends.NCCL.name


def _tell_namesakes_apart(dumps: Mapping[int, Dump]) -> None:
    """Rename groups that share a name, as those of one `split_group` call can."""
    variants: dict[str, dict[int, tuple[int, ...]]] = {}
    for dump in dumps.values():
        for name, ranks in dump.members.items():
            variants.setdefault(name, {})[id(ranks)] = ranks
    for name, member_lists in variants.items():
        if len(set(member_lists.values())) == 1:
            continue
        if name == DEFAULT_GROUP:
            raise InputError("the dumps come from jobs of different sizes: explain each by itself")
        for dump in dumps.values():
            if name in dump.members:
                _rename_group(dump, name, f"{name}/{dump.members[name][0]}")


def _rename_group(dump: Dump, old: str, new: str) -> None:
    dump.members[new] = dump.members.pop(old)
    if old in dump.labels:
        dump.labels[new] = dump.labels.pop(old)
    if old in dump.ids:
        dump.ids[new] = dump.ids.pop(old)
    if old in dump.mixed:
        dump.mixed.add(new)
    for position, record in enumerate(dump.records):
        if record.group == old:
            dump.records[position] = replace(record, group=new)
    dump.distinct = {id(record): record for record in dump.records}


def _find_groups(run: Run, dumps: Mapping[int, Dump], files: int, given: int | None) -> None:
    """Set the run's size and groups.

    A group's members are the ranks that a dump lists for it, or else those that used it.
    """
    listed: dict[str, tuple[int, ...]] = {}
    labels: dict[str, str] = {}
    distinct: dict[int, Collective] = {}
    for dump in dumps.values():
        listed |= dump.members
        labels |= dump.labels
        distinct |= dump.distinct
    users: dict[str, list[int]] = {}
    for rank, dump in sorted(dumps.items()):
        for name in dump.labels:
            users.setdefault(name, []).append(rank)
    calls: dict[str, list[Collective]] = {name: [] for name in users}
    for record in distinct.values():
        calls[record.group].append(record)

    sizes = {name: len(listed.get(name, ())) or implied_size(calls[name]) for name in users}
    highest = max((max(ranks) for ranks in listed.values()), default=0)
    largest = max((size or 0 for size in sizes.values()), default=0)
    run.size = world_size(max(files, highest + 1, largest), given)
    if given:
        sizes[DEFAULT_GROUP] = given

    for name, ranks in users.items():
        if name in listed:
            members = listed[name]
        elif name == DEFAULT_GROUP or sizes[name] == run.size:
            members = tuple(range(run.size))
        else:
            members = tuple(ranks)
        if strays := set(ranks) - set(members):
            raise InputError(
                f"{dumps[min(strays)].name} is not rank {min(strays)}'s dump, or not of this job:"
                f" it uses a group of {ranks_text(members)}"
            )
        run.groups[name] = Group(name, members, labels[name])
        if (size := sizes[name]) and size >= len(members):
            run.evidence.sizes[name] = size


def _history(run: Run, rank: int, dump: Dump, aligned: bool) -> CallHistory:
    """Turn a rank's dump into its records, and note which of them are unfinished.

    `aligned` says that no rank's dump has wrapped, so that calls can be counted from the start.
    """
    history = CallHistory(rank)
    # Up to torch 2.5, transfers use up numbers too, so there the collectives must be counted.
    mixed = {record.group for record in dump.distinct.values() if record.op in TRANSFERS}
    placed: dict[tuple[int, bool], Collective] = {}
    first = min(dump.unfinished, default=None)
    waits: list[int | None] = []
    unfinished: list[int] = []
    taken = 0
    if not mixed:
        taken = history.add_in_step(dump.records[:first], dump.numbers)
    for position in range(taken, len(dump.records)):
        record, number = dump.records[position], dump.numbers[position]
        index: int | None
        if record.op in TRANSFERS:
            # From torch 2.16 gloo's are listed, but without the tags by which they pair.
            if not run.semantics.dumps_transfers:
                continue
            # Transfers pair by their order from the start, which a wrapped dump has lost.
            if not aligned and position not in dump.unfinished:
                continue
            key = id(record), position in dump.batches
            if key not in placed:
                placed[key] = replace(record, peer=_peer(run, record), batched=key[1])
            index = history.add_transfer(placed[key])
        else:
            if aligned and record.group in mixed:
                number = history.last.get(record.group, 0) + 1
            if (index := history.add(record, max(number, 1))) is None:
                index = _start_over(history, record, number)
                waits.clear()
                unfinished.clear()
        if position in dump.unfinished and index is not None:
            unfinished.append(index)
        if position == first or (first is not None and dump.batches.get(position) == first):
            waits.append(index)
    if unfinished:
        run.evidence.unfinished[rank] = unfinished
    history.wait_in(waits)
    return history


def _start_over(history: CallHistory, record: Collective, number: int) -> int | None:
    """Forget the records so far, because the numbers have jumped.

    That happens when a job destroys its groups and makes them again.
    """
    history.log.records.clear()
    history.log.forgotten.update(history.last)
    del history.last[record.group]
    return history.add(record, max(number, 1))


def _peer(run: Run, record: Collective) -> int | None:
    """Return a transfer's peer as a global rank, if the group's members are known for sure."""
    members = run.groups[record.group].ranks
    certain = record.group == DEFAULT_GROUP or run.evidence.sizes.get(record.group) == len(members)
    if record.peer is None or not certain or record.peer >= len(members):
        return None
    return members[record.peer]
