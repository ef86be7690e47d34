"""Reads a watch folder as a new coordinator would, and changes nothing in it."""

from __future__ import annotations

from pathlib import Path

from .._analysis.last_seen import last_seen
from .._model.errors import InputError
from .._model.findings import Caveat, Remark
from .._model.run import Ending, Run
from .._model.text import shortened
from .._postmortem.reading import read_runs
from .._storage.schemas import Loader
from .._supervise.clock import Clock
from .builder import JobBuilder
from .folder import JobFolder
from .messages import SILENCE, Inbox, NodeMessage
from .state import JobState, NodeEntry, WatchedWorld

_ATTEMPTS = 5  # A coordinator that is at work may trim what is about to be read.


def is_watch_folder(path: Path) -> bool:
    return path.is_dir() and JobFolder.find(path) is not None


def read_watch_folder(path: Path, clock: Clock | None = None) -> list[tuple[str, Run]]:
    """Return each world of the latest job: as it was kept, or else as far as it has come.

    Unless the job is over, this first listens for its watchers' heartbeats,
    which takes a second if they live and `SILENCE` seconds if one does not.
    """
    clock = clock or Clock()
    folder = JobFolder.find(path)
    assert folder
    present = {node for node in folder.nodes() if not folder.has_left(node)}
    unheard = present - set(folder.heartbeats(present, clock))
    job, runs = _read_open_worlds(folder, clock)
    dead = {node for node in unheard if not job.nodes[node].dismissed}
    for number in folder.worlds():
        ((_, runs[number]),) = read_runs([folder.world(number)])
    if not runs:
        raise InputError(_why_no_world(folder, job, dead))

    for run in runs.values():
        _remark_on_records(run)
    _remark_on_watchers(runs, job, living=present - unheard, dead=dead)
    return [(f"{folder.path}, world {number}", runs[number]) for number in sorted(runs)]


def _remark_on_records(run: Run) -> None:
    """Say if a run's records lack its end or its start."""
    remarks = run.evidence.remarks
    if run.ending is Ending.UNDER_WAY:
        remarks.append(Remark(Caveat.UNDER_WAY))
        remarks.extend(last_seen(run))
    if forgotten := sum(sum(log.forgotten.values()) for log in run.ranks):
        remarks.append(Remark(Caveat.EARLY_CALLS_FORGOTTEN, values=(forgotten,)))


def _remark_on_watchers(
    runs: dict[int, Run], job: JobState, living: set[int], dead: set[int]
) -> None:
    """Say of each world whether it is still watched. `living` and `dead` are nodes.

    What concerns no world that can be shown is said of the last one.
    """
    last = max(runs)
    for number, run in runs.items():
        remarks = run.evidence.remarks
        is_open = number in job.worlds
        if number in job.given_up:
            remarks.append(Remark(Caveat.WATCH_GIVEN_UP, values=(number,)))
        elif is_open and job.worlds[number].nodes <= living:
            remarks.append(Remark(Caveat.STILL_WATCHED))
        if dead and (is_open or number == last):
            hosts = shortened(job.hosts_of(dead))
            remarks.append(Remark(Caveat.WATCHER_SILENT, values=(hosts, SILENCE)))
    for number in job.given_up:
        if number not in runs and number > min(runs):  # It had too many records to keep.
            runs[last].evidence.remarks.append(Remark(Caveat.WATCH_GIVEN_UP, values=(number,)))


def _why_no_world(folder: JobFolder, job: JobState, dead: set[int]) -> str:
    if job.worlds_seen:
        return f"no world of the job in {folder.path} got through init_process_group and was kept"
    reason = f"no process of the job in {folder.path} has called init_process_group"
    if dead:
        reason += f", and the watcher on {shortened(job.hosts_of(dead))} is dead or cut off"
    return reason


def _read_open_worlds(folder: JobFolder, clock: Clock) -> tuple[JobState, dict[int, Run]]:
    """Return the job's state, and the run of each world that is still being followed."""
    try:
        load = folder.loader()
        for _ in range(_ATTEMPTS):
            saved = folder.saved_state()
            job = _caught_up(folder, load, clock)
            if folder.saved_state() == saved:
                break
        return job, {number: _as_it_stands(world, load) for number, world in job.worlds.items()}
    except OSError:
        raise
    except Exception as error:  # Whatever unpickling or following made-up records can raise.
        raise InputError(
            f"{folder.path} is damaged, or a newer pytest-distrepro wrote it: {error!r}"
        ) from None


def _caught_up(folder: JobFolder, load: Loader, clock: Clock) -> JobState:
    """Return the saved state, with all that the nodes have written since."""
    job = folder.load_state(load)
    for node in folder.nodes():
        entry = job.nodes.setdefault(node, NodeEntry())
        inbox: Inbox[NodeMessage] = Inbox(folder.reports(node), load, clock, entry.bookmark)
        position = None
        while not entry.dismissed and position != inbox.tape.position:
            position = inbox.tape.position
            for message in inbox.read():
                job.take(node, message, load)
    return job


def _as_it_stands(world: WatchedWorld, load: Loader) -> Run:
    """Return the run of a world that is still followed, as a run that is under way.

    No hang is proven from it. Only the coordinator can do that, by looking at all ranks at once.
    """
    builder = JobBuilder(world.state, load)
    builder.take(world.take_unread())
    builder.cut_short()
    builder.run.ending = Ending.UNDER_WAY
    return builder.run
