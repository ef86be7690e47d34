"""Reads a watch folder as a new judge would, and changes nothing in it."""

from __future__ import annotations

from pathlib import Path

from ..._analysis.last_seen import last_seen
from ..._model.errors import InputError
from ..._model.findings import Caveat, Remark
from ..._model.run import Ending, Run
from ..._postmortem.reading import read_runs
from .building import JobBuilder
from .folder import JobFolder
from .judge import saved_roster
from .messages import Inbox, Report
from .roster import NodeEntry, WatchedWorld

_ATTEMPTS = 5  # A judge that is at work may trim what is about to be read.


def is_watch_folder(path: Path) -> bool:
    return path.is_dir() and JobFolder.find(path) is not None


def read_watch_folder(path: Path) -> list[tuple[str, Run]]:
    """Each world of the latest job: as it was kept, or else as far as it has come."""
    folder = JobFolder.find(path)
    assert folder
    runs = {} if folder.is_over else _followed(folder)
    for number in folder.worlds():
        ((_, runs[number]),) = read_runs([folder.world(number)])
    if not runs:
        raise InputError(f"no process of the job in {folder.path} has called init_process_group")
    for run in runs.values():
        if run.ending is Ending.UNDER_WAY:
            run.evidence.remarks.extend([Remark(Caveat.UNDER_WAY), *last_seen(run)])
        if forgotten := sum(sum(log.forgotten.values()) for log in run.ranks):
            run.evidence.remarks.append(Remark(Caveat.EARLY_CALLS_FORGOTTEN, values=(forgotten,)))
    return [(f"{folder.path}, world {number}", runs[number]) for number in sorted(runs)]


def _followed(folder: JobFolder) -> dict[int, Run]:
    try:
        for _ in range(_ATTEMPTS):
            state = folder.state()
            worlds = _catch_up(folder)
            if folder.state() == state:
                break
        return {world.number: _as_it_stands(world) for world in worlds}
    except OSError:
        raise
    except Exception as error:  # Whatever unpickling or following made-up records can raise.
        raise InputError(
            f"{folder.path} is damaged, or another version of pytest-distrepro wrote it: {error!r}"
        ) from None


def _catch_up(folder: JobFolder) -> list[WatchedWorld]:
    roster = saved_roster(folder)
    for node in folder.nodes():
        entry = roster.nodes.setdefault(node, NodeEntry())
        inbox: Inbox[Report] = Inbox(folder.reports(node), entry.bookmark)
        position = None
        while not entry.dismissed and position != inbox.tape.position:
            position = inbox.tape.position
            for report in inbox.read():
                roster.take(node, report)
    return list(roster.worlds.values())


def _as_it_stands(world: WatchedWorld) -> Run:
    """Only the judge can prove a hang, since only it has looked at all ranks at once."""
    builder = JobBuilder(world.progress)
    builder.take(world.take_unread())
    builder.cut_short()
    builder.run.ending = Ending.UNDER_WAY
    return builder.run
