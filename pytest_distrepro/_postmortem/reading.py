"""From watchdog logs, flight-recorder dumps and kept artifacts to runs."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import PurePath

from .._model.errors import InputError
from .._model.run import Run
from .._model.text import COLLECT_DUMPS, shortened
from .._storage import run_file
from . import files
from .calls import MOST_RANKS
from .dumps.file import DumpLoader
from .dumps.runs import Dumps
from .logs.evidence import log_evidence
from .logs.facts import Log
from .logs.runs import split_runs
from .logs.scan import scan
from .together import together


def read_runs(
    paths: Iterable[str | os.PathLike[str]], ranks: int | None = None
) -> list[tuple[str, Run]]:
    """Every run in these files and folders, with a name for it. `-` is standard input.

    Artifacts come first, then dumps with their logs, then other logs.
    `ranks` is the job's size, if the user knows it.
    The list is never empty: input without a run raises `InputError`.
    """
    if ranks is not None and not 1 <= ranks <= MOST_RANKS:
        raise InputError(f"--ranks must be from 1 to {MOST_RANKS}, not {ranks}")
    names = [os.fspath(path) for path in paths]
    runs: list[tuple[str, Run]] = []
    logs: list[Log] = []
    unread: list[str] = []
    dumps, loader = Dumps(), DumpLoader()
    artifact_folders = set()
    for source in files.sources(names):
        if source.is_artifact:
            runs.append(_read_artifact(source))
            artifact_folders.add(PurePath(source.name).parent)
        elif source.is_dump:
            dumps.add(source, loader)
        elif packing := files.unreadable_packing(source):
            unread.append(f"{source.name} is packed with {packing}: unpack it first")
        else:
            logs.append(scan(source))
    # In an archive, the ranks' output may come before the artifact that stands for it.
    logs = [
        log
        for log in logs
        if log.name in names or PurePath(log.name).parent not in artifact_folders
    ]
    for log in logs:
        if not log.reports and not log.said:
            dumps.add_blank(log.name)
    logged = [(story.name, log_evidence(story, ranks)) for story in split_runs(logs)]
    runs += together(list(dumps.runs(ranks)), logged)
    if not runs:
        raise InputError(dumps.damage() or shortened(unread[:1]) or _nothing_found(names, logs))
    return runs


def _read_artifact(source: files.Source) -> tuple[str, Run]:
    data = source.document()
    try:
        return run_file.decode_checked(data)
    except InputError as error:
        raise InputError(f"{source.name}: {error}") from None


def _nothing_found(names: list[str], logs: list[Log]) -> str:
    where = shortened([files.display(name) for name in names])
    if all(log.blank for log in logs):
        return f"{where} is empty"
    if all(log.binary for log in logs):
        return f"{where} is binary, and not a flight-recorder dump"
    return (
        f"{where} shows no failure: no NCCL watchdog timeout, exception, death, stack or dump. If"
        f" the job hangs, give every rank's `py-spy dump`, or {COLLECT_DUMPS}"
    )
