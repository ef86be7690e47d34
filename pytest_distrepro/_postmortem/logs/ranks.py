"""Works out whose each entry of a run is, as far as its prefixes and the launchers' lines tell.

Only torch's `[rank3]:` is sure. A launcher has numbers of its own, which are the ranks in a job
of one node or of one task for each rank. A process id names a rank if another line has both.
Errors that have no name at all are left to `endings`.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ..._model.events import LogEventKind
from .entries import ErrorOrigin, LogEntry
from .launches import LoggedRun
from .speakers import Speaker


def workers_seen(logged: LoggedRun) -> int:
    """Return how many ranks torchrun has stopped or seen fail, on all nodes together."""
    pids: set[int | None] = set()
    for entry in logged.entries:
        if entry.is_from_torchrun:
            pids.add(entry.speaker.pid)
    for notes in logged.notes:
        pids |= notes.stopped
    return len(pids)


class RankFinder:
    """Translates the names that one run's lines give their speakers into ranks.

    A line may have only a process id, a local rank or a Slurm task. Whether the last two are ranks
    depends on the whole run, so that is decided once, here. For example, Slurm's tasks are not
    ranks if torchrun has spoken, because one task then starts several ranks.
    """

    def __init__(self, logged: LoggedRun) -> None:
        speakers = [entry.speaker for entry in logged.entries]
        known = [speaker for speaker in speakers if speaker.rank is not None]
        self._by_pid: dict[int | None, int | None] = {}
        for notes in logged.notes:
            self._by_pid.update(notes.ranks.items())
        for speaker in known:
            if speaker.pid is not None:
                self._by_pid[speaker.pid] = speaker.rank

        has_torchrun = any(entry.is_from_torchrun for entry in logged.entries)
        tasks_fit = all(speaker.task in (None, speaker.rank) for speaker in known)
        self._tasks_are_ranks = tasks_fit and not has_torchrun
        self._locals_are_ranks = _may_be_one_node(logged, speakers)
        self._is_one_node = any(notes.one_node for notes in logged.notes)

        # torchrun's summary ties a local rank to a rank. That holds if only one node has it.
        self._by_local: dict[int | None, set[int | None]] = {}
        for speaker in known:
            if speaker.local is not None:
                self._by_local.setdefault(speaker.local, set()).add(speaker.rank)

    def find(self, speaker: Speaker, place: int | None = None) -> tuple[int | None, bool]:
        """Return the speaker's rank if there is a sign of it, and whether that is a guess."""
        if speaker.rank is not None:
            return speaker.rank, False
        if speaker.pid in self._by_pid:
            return self._by_pid[speaker.pid], False
        listed = self._by_local.get(speaker.local, set())
        if speaker.local is not None and self._locals_are_ranks:
            return speaker.local, not self._is_one_node and speaker.local not in listed
        if len(listed) == 1 and speaker.pid is None:
            return next(iter(listed)), True
        if place is not None:
            return place, True
        if speaker.task is not None and speaker.local is None and self._tasks_are_ranks:
            return speaker.task, True
        return None, False

    def name(self, entry: LogEntry) -> None:
        """Give the entry's event its rank, or else whatever tells its process from the others."""
        speaker, event = entry.speaker, entry.event
        event.host = speaker.host
        if entry.origin is ErrorOrigin.LAUNCHER and event.kind is not LogEventKind.EXITED:
            event.is_launcher = True
            return
        if event.kind in (LogEventKind.STOPPED, LogEventKind.HOST_OUT_OF_MEMORY):
            event.rank = speaker.rank  # Slurm prints these under the label of its first task.
            return
        event.rank, event.guessed = self.find(speaker, entry.place)
        if event.rank is not None:
            return
        for title, number in (
            ("local rank", speaker.local),
            ("task", speaker.task),
            ("pid", speaker.pid),
        ):
            if number is not None:
                event.process = f"{title} {number}"
                return


def _may_be_one_node(logged: LoggedRun, speakers: Sequence[Speaker]) -> bool:
    """Return whether local ranks may be global ranks, because nothing shows a second node."""
    with_local = [speaker for speaker in speakers if speaker.local is not None]
    for speaker in with_local:
        if speaker.rank not in (None, speaker.local) or speaker.task:
            return False
    if len({speaker.host for speaker in with_local} - {""}) > 1:
        return False
    processes = {(speaker.local, speaker.pid) for speaker in with_local if speaker.pid}
    if len(processes) > len({local for local, _ in processes}):
        return False  # Two processes have one local rank.
    if not any(notes.stopped for notes in logged.notes):
        return True
    # If a rank is beyond the workers that torchrun has listed, some worker ran on another node.
    ranks = [speaker.rank or 0 for speaker in speakers]
    ranks += [report.rank or 0 for report in logged.reports]
    return max(ranks) < workers_seen(logged)


def translate_named_ranks(entry: LogEntry) -> None:
    """Make ranks of the numbers in a message, which count within a group. Drop what is unsure."""
    event = entry.event
    if event.kind is LogEventKind.DUMP_SIGNAL:
        if "own" in event.values and event.rank is not None:
            event.named = (event.rank,)
        return

    if event.kind is LogEventKind.NO_NCCL_ID:
        if event.named:  # The id is for a transfer, and its key names both sides.
            receiver = int(event.values["receiver"])
            if event.guessed:
                event.rank = receiver
            if event.rank not in (None, receiver):
                event.named = ()
            return
        event.named = (0,)

    if entry.place is not None and entry.place != event.rank:
        event.named = ()
        own_call = event.fingerprints.get(entry.place)
        if own_call and event.rank is not None:
            event.fingerprints = {event.rank: own_call}


def ranks_logged_elsewhere(logged: LoggedRun, heard: Collection[int], size: int) -> set[int]:
    """Return the ranks on nodes whose output is not in these logs, so that silence means nothing.

    Where every node writes here, a silent node may have died, and its ranks remain suspects.
    """
    failed_nodes = len(logged.root_causes) or 1
    started_nodes = sum(notes.starts for notes in logged.notes)
    if any(notes.all_nodes for notes in logged.notes) or started_nodes > failed_nodes:
        return set()
    present = set(heard)
    for notes in logged.notes:
        present |= notes.heard

    # torchrun does not list a rank that has ended well, so the count must divide the job evenly.
    per_node, remainder = divmod(workers_seen(logged), failed_nodes)
    fits_nodes = per_node > 1 and all(first % per_node == 0 for first in logged.root_causes)
    if fits_nodes and not remainder and size % per_node == 0:
        nodes = {rank // per_node for rank in (*present, *logged.root_causes)}
        return {rank for rank in range(size) if rank // per_node not in nodes}
    first_here = min((*present, *logged.root_causes), default=0)
    if first_here in logged.root_causes:
        return set(range(first_here))
    return set()
