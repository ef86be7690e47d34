"""From watchdog logs, flight-recorder dumps and kept artifacts to runs."""

from __future__ import annotations

import os
from collections.abc import Iterable

from .._model import artifact
from .._model.errors import InputError
from .._model.run import Run
from .._model.text import COLLECT_DUMPS, shortened
from . import files
from .artifacts import read_artifact
from .calls import MOST_RANKS
from .dumps.file import DumpLoader
from .dumps.runs import Dumps
from .logs.evidence import log_evidence
from .logs.facts import Log
from .logs.lines import scan
from .logs.runs import split_runs

__all__ = ["read_runs"]

_SIGNS = {
    "heartbeat": "shows that torch's watchdog thread itself got stuck, as when a CUDA call blocks"
    " or the GIL is held, and names no collective. Take every rank's stack with `py-spy dump`"
    f" while it hangs, check dmesg for Xid errors, or {COLLECT_DUMPS}",
    "gloo": "shows that gloo timed out or lost a peer, and gloo names neither the collective nor"
    " the absent rank. Look for an earlier error on another rank, or run the script under"
    " `distrepro run`, which names both",
}


def read_runs(
    paths: Iterable[str | os.PathLike[str]], ranks: int | None = None
) -> list[tuple[str, Run]]:
    """Every run in these files and folders, with a name for it. `-` is standard input.

    Artifacts come first, then dumps, then logs. `ranks` is the job's size, if the user knows it.
    The list is never empty: input without a run raises `InputError`.
    """
    if ranks is not None and not 1 <= ranks <= MOST_RANKS:
        raise InputError(f"--ranks must be from 1 to {MOST_RANKS}, not {ranks}")
    names = [os.fspath(path) for path in paths]
    runs: list[tuple[str, Run]] = []
    logs: list[Log] = []
    dumps, loader = Dumps(), DumpLoader()
    for name in files.walk(names):
        with files.opened(name) as source:
            if source.is_artifact or name.endswith(os.sep + artifact.FILE_NAME):
                runs.append(read_artifact(source))
            elif source.is_dump:
                dumps.add(source, loader)
            else:
                logs.append(scan(source))
    for log in logs:
        if not log.reports:
            dumps.add_blank(log.name)
    runs += dumps.runs(ranks)
    runs += [(story.name, log_evidence(story, ranks)) for story in split_runs(logs)]
    if not runs:
        raise InputError(dumps.damage() or _nothing_found(names, logs))
    return runs


def _nothing_found(names: list[str], logs: list[Log]) -> str:
    where = shortened([files.display(name) for name in names])
    if not any(log.length for log in logs):
        return f"{where} is empty"
    if all(log.binary for log in logs):
        return f"{where} is binary, and not a flight-recorder dump"
    for sign, meaning in _SIGNS.items():
        if showing := [log.name for log in logs if sign in log.signs]:
            return f"{showing[0]} {meaning}"
    return (
        f"no NCCL watchdog timeout, flight-recorder dump or artifact in {where}. Wait for the"
        f" timeout and give every rank's standard error, or {COLLECT_DUMPS}"
    )
