"""Works out which of a run's errors ended a process, and whose the errors without a name are.

A log has many errors that are not the cause. Some were handled, some are repeats, and most come
after the job was already lost. An error counts only if nothing shows that its process lived on.
"""

from __future__ import annotations

import signal
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import zip_longest

from ..._model.events import OWN_FAULTS, FinalOutput, LogEvent, LogEventKind
from .entries import ErrorOrigin, LaterProgress, LogEntry
from .launches import LoggedRun
from .ranks import RankFinder, translate_named_ranks, workers_seen

# A launcher stops the remaining ranks with these.
_LAUNCHERS_SIGNALS = (-signal.SIGTERM, -signal.SIGKILL)
# No process takes this many seconds to exit after the exception that ends it.
_SLOWEST_EXIT = 300


def events_of(logged: LoggedRun) -> list[LogEvent]:
    """Return the events that may bear on how the run ended, in the order of the logs."""
    finder = RankFinder(logged)
    entries = _without_repeats(logged.entries)
    for entry in entries:
        finder.name(entry)
    _mark_lone_interrupts(logged, entries)
    _mark_late(logged, entries)

    survival = _Survival(logged, entries)
    entries = [entry for entry in entries if not survival.was_survived(entry)]
    entries = _match_errors_to_ends(entries, workers_seen(logged))
    _add_final_outputs(logged, entries, finder)
    for entry in entries:
        translate_named_ranks(entry)
    return [entry.event for entry in entries]


def name_by_elimination(events: list[LogEvent], silent: Collection[int]) -> None:
    """Give a nameless error to the one rank that did not live to time out, if there is one.

    If every rank timed out, then none was ended by that error, and it is dropped.
    """
    for event in list(events):
        is_nameless = event.rank is None and not event.process and not event.late
        if not (is_nameless and event.maybe_caught and event.kind in OWN_FAULTS):
            continue
        if len(silent) == 1:
            (event.rank,) = silent
            event.guessed = True
            return
        if not silent:
            events.remove(event)


def _without_repeats(entries: Sequence[LogEntry]) -> list[LogEntry]:
    """Keep one entry for each message.

    torchrun tells of a death in a line and in its summary. C++ repeats an exception without its
    prefix, and so does any hook that prints a traceback before torch's hook does.
    """
    # An entry without a rank is a repeat if one with a rank has told of the same.
    summarised = set()
    named_messages = set()
    for entry in entries:
        if entry.speaker.rank is None:
            continue
        if entry.is_from_torchrun:
            summarised.add((entry.speaker.pid, entry.speaker.local))
        if entry.is_error or entry.place is not None:
            named_messages.add((entry.place, entry.event.text))

    distinct: dict[tuple[object, ...], LogEntry] = {}
    for entry in entries:
        speaker, event = entry.speaker, entry.event
        if speaker.rank is None:
            if entry.is_from_torchrun and (speaker.pid, speaker.local) in summarised:
                continue
            if (entry.place, event.text) in named_messages:
                continue
            event.noticed_first |= entry.is_from_torchrun

        key: tuple[object, ...] = speaker, entry.place, event.kind, event.text
        if event.kind is LogEventKind.SEEN and speaker.rank is None and speaker.pid is None:
            key = (entry,)  # Each stack without a name is another process's.
        first = distinct.setdefault(key, entry)
        if first is entry or not entry.is_error:
            continue
        if first.progress is LaterProgress.LONG or first.own_progress:
            del distinct[key]
            distinct[key] = entry  # It happened again later, and that may have been the end.
        elif not speaker.identities():
            first.event.copies += event.copies
            first.progress = entry.progress
            if entry.origin is ErrorOrigin.SCRIPT:
                first.origin = entry.origin
    return list(distinct.values())


class _WatchdogTimeouts:
    """When and on which ranks a run's watchdogs timed out."""

    def __init__(self, logged: LoggedRun, entries: Sequence[LogEntry]) -> None:
        self.ranks: set[int | None] = set()
        self._first_positions: dict[str, int] = {}  # By file.
        times = []
        for report in logged.reports:
            if report.timed_out and not report.interrupted:
                self._add(report.speaker, report.file, report.position)
                times.append(report.time)
        for entry in entries:
            if entry.event.timed_out_after:
                self._add(entry.event.rank, entry.file, entry.position)
                times.append(entry.event.time)
        self._first_time = min(filter(None, times), default=None)

    def _add(self, rank: int | None, file: str, position: int) -> None:
        self.ranks.add(rank)
        self._first_positions[file] = min(position, self._first_positions.get(file, position))

    def came_before(self, entry: LogEntry) -> bool:
        """Return whether a timeout came before the entry.

        Times decide if both are known. Otherwise the order of lines does, which says something only
        within one file.
        """
        if entry.event.time and self._first_time:
            return entry.event.time >= self._first_time
        return entry.position > self._first_positions.get(entry.file, entry.position)


def _mark_lone_interrupts(logged: LoggedRun, entries: Sequence[LogEntry]) -> None:
    """Make a rank's own fault of an interrupt, if the other ranks then timed out waiting for it."""
    timeouts = _WatchdogTimeouts(logged, entries)
    if not timeouts.ranks:
        return
    stops = []
    for entry in entries:
        if entry.event.kind is LogEventKind.STOPPED and not timeouts.came_before(entry):
            stops.append(entry)
    if all(entry.origin is ErrorOrigin.SCRIPT or entry.event.rank is not None for entry in stops):
        for entry in stops:
            entry.event.kind = LogEventKind.INTERRUPTED
            entry.event.exit_code = None
            entry.event.maybe_caught = entry.event.rank is None


def _mark_late(logged: LoggedRun, entries: Sequence[LogEntry]) -> None:
    """Mark what came after a timeout, a stop or a failure that had already doomed the job."""
    timeouts = _WatchdogTimeouts(logged, entries)
    stopped_files: set[str] = set()
    explained_files: set[str] = set()  # Their stop did not follow from a failure.
    failed_files: set[str] = set()
    for entry in entries:
        event = entry.event
        event.outlived = event.rank is not None and event.rank in timeouts.ranks
        # Slurm tells of a kill for memory only when the job ends.
        if event.kind is LogEventKind.HOST_OUT_OF_MEMORY or event.timed_out_after:
            continue

        event.late = timeouts.came_before(entry)
        if entry.is_from_torchrun:
            # Its summary lists the ranks that it stopped itself, beside the one that failed.
            event.late |= event.exit_code in _LAUNCHERS_SIGNALS and not event.noticed_first
            # It takes its time to report, so another node's clean-up may come before it.
            event.late |= entry.file in explained_files
        else:
            event.late |= entry.file in stopped_files
        event.late |= event.is_launcher and entry.file in failed_files

        if event.kind is LogEventKind.STOPPED:
            stopped_files.add(entry.file)
            if event.is_explained_stop:
                explained_files.add(entry.file)
        elif event.kind is LogEventKind.EXITED:
            failed_files.add(entry.file)


def _could_end(error: LogEntry, end: LogEvent) -> bool:
    """Return whether a process could have ended in this way because of this error."""
    event = error.event
    code = end.exit_code
    if code in _LAUNCHERS_SIGNALS:
        return False
    if error.origin is ErrorOrigin.NATIVE:
        return code is None or code < 0
    if error.origin is ErrorOrigin.SCRIPT:
        return True  # The status is 1, unless the process also crashes on its way out.
    if event.time and end.time and end.time - event.time > _SLOWEST_EXIT:
        return False
    # A program may print an exception and exit with a status of its own, but only at once.
    return code in (1, None) or (code > 0 and error.progress is LaterProgress.NONE)


class _Survival:
    """Decides which errors of a run were handled, or were outlived by their process.

    A log prints a caught exception much like a fatal one. So each error is weighed against what
    came after it: whether output went on, whether another error followed, and whether any process
    ended in a way that this error could have caused.
    """

    def __init__(self, logged: LoggedRun, entries: Sequence[LogEntry]) -> None:
        in_time = [entry for entry in entries if not entry.event.late]
        self._ends: dict[int | None, list[LogEvent]] = defaultdict(list)  # By rank.
        end_by_code = {}
        for end in _distinct_ends(in_time):
            self._ends[end.rank].append(end)
            end_by_code[end.exit_code] = end
        self._kinds_of_end = list(end_by_code.values())
        self._has_ending = any(entry.is_ending for entry in in_time)
        # From torch 2.3, the exception that ends a rank has a prefix once the rank has joined.
        self._has_prefixes = any(report.rank is not None for report in logged.reports)
        self._has_timeouts = logged.has_hung

        faults = [entry for entry in in_time if entry.event.kind in OWN_FAULTS]
        fatal_faults = [entry for entry in faults if _is_surely_fatal(entry)]
        self._has_fatal_fault = bool(fatal_faults)
        self._last_fatal = fatal_faults[-1] if fatal_faults else None
        self._last_errors = {entry.event.rank: entry for entry in in_time if entry.is_error}

    def was_survived(self, entry: LogEntry) -> bool:
        if not entry.is_error or entry.event.is_launcher:
            return False
        if entry.event.rank is not None:
            return self._did_rank_survive(entry)
        if entry.progress is LaterProgress.LONG:
            return True

        went_on = entry.progress is LaterProgress.BRIEF
        if went_on and self._is_followed_by_another(entry, self._last_fatal):
            return True
        if entry.origin is ErrorOrigin.SCRIPT:
            return went_on and self._has_ending and not self._fits_an_end(entry)
        if entry.origin is ErrorOrigin.NATIVE:
            return went_on and not self._has_timeouts and not self._fits_an_end(entry)

        # It is the traceback of a caught exception or of a helper, unless frames are missing.
        if self._has_fatal_fault:
            return True
        if self._has_ending:
            return not self._fits_an_end(entry) and (went_on or entry.event.kind in OWN_FAULTS)
        return went_on or (self._has_prefixes and entry.event.kind is LogEventKind.RAISED)

    def _did_rank_survive(self, entry: LogEntry) -> bool:
        if entry.progress is LaterProgress.NONE:
            return False
        is_long = entry.progress is LaterProgress.LONG
        if entry.origin is ErrorOrigin.SCRIPT:
            return is_long and entry.own_progress
        if is_long or self._is_followed_by_another(entry, self._last_errors.get(entry.event.rank)):
            return True
        if self._fits_an_end(entry):
            return False
        return entry.own_progress or entry.event.maybe_caught or self._has_ending

    def _fits_an_end(self, entry: LogEntry) -> bool:
        """Return whether the error could have caused an end that may be its own process's."""
        ends = self._kinds_of_end
        if entry.event.rank is not None:
            ends = self._ends[entry.event.rank] + self._ends[None]
        return any(_could_end(entry, end) for end in ends)

    @staticmethod
    def _is_followed_by_another(entry: LogEntry, last: LogEntry | None) -> bool:
        """Return whether `last` is a different error that comes later in the same file."""
        if last is None or last.file != entry.file or last.position <= entry.position:
            return False
        return last.event.likeness != entry.event.likeness


def _is_surely_fatal(entry: LogEntry) -> bool:
    """Return whether an error, taken by itself, is of the sort that ends a process."""
    if entry.progress is LaterProgress.LONG or entry.own_progress:
        return False
    return entry.origin is ErrorOrigin.SCRIPT or not entry.event.maybe_caught


def _distinct_ends(entries: Sequence[LogEntry]) -> list[LogEvent]:
    """Return the ranks' ends. An outer launcher's line about a whole node counts only alone."""
    ends = [entry for entry in entries if entry.event.kind is LogEventKind.EXITED]
    if from_torchrun := [entry for entry in ends if entry.is_from_torchrun]:
        ends = from_torchrun
    events = [entry.event for entry in ends]
    if with_rank := [event for event in events if event.rank is not None]:
        events = with_rank
    # Thousands of ranks may end alike, and srun lists each.
    return list({(event.rank, event.exit_code): event for event in events}.values())


def _match_errors_to_ends(entries: list[LogEntry], workers: int) -> list[LogEntry]:
    """Give the errors that have no name to the ranks that failed without a word of their own.

    Of several such errors the first counts, because the others most likely follow from it.
    """
    in_time = [entry for entry in entries if not entry.event.late]
    errors = [entry for entry in in_time if entry.is_error and not entry.event.is_launcher]
    ends = _distinct_ends(in_time)
    ends_by_rank = {end.rank: end for end in ends}
    nameless = []
    for error in errors:
        event = error.event
        if event.rank is None:
            nameless.append(error)
        elif event.rank in ends_by_rank and _could_end(error, ends_by_rank[event.rank]):
            event.maybe_caught = False

    explained = {error.event.rank for error in errors} - {None}
    unexplained = [end for end in ends if end.rank not in explained]
    by_likeness: dict[object, list[LogEntry]] = defaultdict(list)
    for error in sorted(nameless, key=_precedence):
        by_likeness[error.event.likeness].append(error)
    candidates = list(by_likeness.values())

    clones: dict[LogEntry, list[LogEntry]] = {}  # The entries that take each error's place.
    for alike, next_best in zip_longest(candidates, candidates[1:]):
        first = alike[0]
        failed = [end for end in unexplained if _could_end(first, end)]
        if not failed:
            continue
        unexplained = [end for end in unexplained if not _could_end(first, end)]
        has_rival = next_best is not None and _precedence(next_best[0]) == _precedence(first)
        clones |= {error: [] for error in alike}
        clones[first] = _given_to(
            alike, failed, is_unsure=has_rival, is_everyone=len(failed) == workers
        )

    matched: list[LogEntry] = []
    for entry in entries:
        matched += clones.get(entry, [entry])
    return matched


def _precedence(error: LogEntry) -> tuple[bool, bool, bool]:
    """Return a value that is least for the nameless errors that most likely ended a rank."""
    is_own = error.event.kind in OWN_FAULTS or error.event.kind is LogEventKind.FATAL
    return not is_own, error.origin is not ErrorOrigin.SCRIPT, error.origin is ErrorOrigin.HELPER


def _given_to(
    alike: Sequence[LogEntry], failed: Sequence[LogEvent], *, is_unsure: bool, is_everyone: bool
) -> list[LogEntry]:
    """Return the entries that stand for some alike errors, now that these ranks ended of them."""
    for error in alike:
        if error.origin is ErrorOrigin.SCRIPT or error.progress is LaterProgress.NONE:
            error.event.maybe_caught = False
    copies = sum(error.event.copies for error in alike)
    if copies < len(failed) or failed[0].rank is None:
        return list(alike)  # Nothing says which of the ranks they are.

    if is_everyone:
        copies = len(failed)  # Any more are a logger's or a hook's.
    first = alike[0]
    entries = []
    for end in sorted(failed, key=lambda end: end.rank or 0):
        guessed = end.guessed or is_unsure
        event = replace(first.event, rank=end.rank, guessed=guessed, process="", copies=copies)
        entries.append(replace(first, event=event))
    return entries


def _add_final_outputs(logged: LoggedRun, entries: Sequence[LogEntry], finder: RankFinder) -> None:
    """Give each end the last words of its rank, or else the last words that have no name."""
    by_rank: dict[int | None, FinalOutput] = {}
    for notes in logged.notes:
        for speaker, output in notes.final_outputs.items():
            rank, _ = finder.find(speaker)
            if rank is None and speaker.identities():
                continue  # It is some other process's.
            if rank not in by_rank or (output.is_error and not by_rank[rank].is_error):
                by_rank[rank] = output
    for entry in entries:
        event = entry.event
        if event.kind is LogEventKind.EXITED:
            own = by_rank.get(event.rank)
            nameless = by_rank.get(None)
            event.final_output = own or nameless
            if nameless and nameless.is_error and not (own and own.is_error):
                event.final_output = nameless
