"""Makes runs of the logs, flight-recorder dumps and kept artifacts that a user names."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import PurePath

from .._model.errors import InputError
from .._model.findings import Caveat, Remark
from .._model.run import Run, Status
from .._model.text import COLLECT_DUMPS, shortened
from .._storage import run_file
from . import files
from .calls import MOST_RANKS
from .dumps.file import DumpLoader
from .dumps.runs import Dumps
from .logs.entries import Log
from .logs.evidence import runs_of
from .logs.scan import scan
from .logs.speakers import owner_of
from .together import together

_MOST_NAMED = 3  # So many unread files are named one by one.


def read_runs(
    paths: Iterable[str | os.PathLike[str]], ranks: int | None = None
) -> list[tuple[str, Run]]:
    """Return every run in these files and folders, with a name for it. `-` is standard input.

    Artifacts come first, then dumps with their logs, then other logs. `ranks` is the job's size, if
    the user knows it. The list is never empty, because input without a run raises `InputError`.
    """
    if ranks is not None and not 1 <= ranks <= MOST_RANKS:
        raise InputError(f"--ranks must be from 1 to {MOST_RANKS}, not {ranks}")
    names = [os.fspath(path) for path in paths]
    found = _SortedFiles()
    for source in files.sources(names, found.unread.append):
        found.add(source)

    # In an archive, the ranks' output may come before the artifact that stands for it.
    logs = []
    for log in found.logs:
        is_beside_artifact = PurePath(log.name).parent in found.artifact_folders
        if log.name in names or not is_beside_artifact:
            logs.append(log)

    for log in logs:
        if not log.shows_failure:
            found.dumps.add_blank(log.name)
    dead = together(list(found.dumps.runs(ranks)), runs_of(logs, ranks))

    runs = [*found.artifacts, *dead]
    if not runs:
        causes = shortened([str(error) for error in found.unread], "; ")
        raise InputError(found.dumps.damage() or causes or _nothing_found(names, logs))
    for _, run in runs:
        _allow_for_unread(run, found.unread)
    return runs


class _SortedFiles:
    """Sorts the files by their kind, and reads each."""

    def __init__(self) -> None:
        self.artifacts: list[tuple[str, Run]] = []
        self.artifact_folders: set[PurePath] = set()
        self.dumps = Dumps()
        self.logs: list[Log] = []
        self.unread: list[files.UnreadableError] = []
        self._loader = DumpLoader()

    def add(self, source: files.InputFile) -> None:
        if source.is_artifact:
            self.artifacts.append(_read_artifact(source))
            self.artifact_folders.add(PurePath(source.name).parent)
        elif source.is_dump:
            self.dumps.add(source, self._loader)
        else:
            try:
                self.logs.append(scan(source))
            except files.UnreadableError as error:
                self.unread.append(error)


def _read_artifact(source: files.InputFile) -> tuple[str, Run]:
    data = source.document()
    try:
        return run_file.decode_checked(data)
    except InputError as error:
        raise InputError(f"{source.name}: {error}") from None


def _allow_for_unread(run: Run, unread: list[files.UnreadableError]) -> None:
    """Name the files that could not be read, and excuse the ranks whose lines they may hold.

    A silent rank is a suspect, but not if its words may be in such a file. A file whose name has a
    task's number excuses that rank alone, and any other file excuses every unheard rank.
    """
    evidence = run.evidence
    for error in unread[:_MOST_NAMED]:
        evidence.remarks.append(Remark(Caveat.FILE_UNREAD, values=(error,)))
    if rest := [error.name for error in unread[_MOST_NAMED:]]:
        evidence.remarks.append(Remark(Caveat.FILE_UNREAD, values=(shortened(rest),)))

    unheard = {log.rank for log in run.ranks if log.status is Status.UNHEARD}
    for error in unread:
        owner = owner_of(error.name).task
        if owner is None:
            evidence.elsewhere |= unheard
        elif owner in unheard:
            evidence.elsewhere |= {owner}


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
