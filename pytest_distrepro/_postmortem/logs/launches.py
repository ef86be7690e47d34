"""Sorts the items of any number of log files into runs, one for each launch of a job.

One file may hold many launches, as when a job is restarted, and one launch may have a file for each
node or rank. So each file is first cut into parts, and the parts are then joined.

A file is *certainly* cut where a launcher starts after a failure, where training goes on after the
job's end, and where a launcher or a rank fails a second time. It is *possibly* cut after a
launcher's summary, at a long gap in time, and where a rank hangs again. Parts that are only
possibly apart are joined unless they contradict each other: in one launch a rank hangs once, a
launcher fails once, and all of it happens at about one time.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from ..._model.events import OWN_FAULTS, PEER_FAILURES, LogEventKind
from ..calls import longest_lag
from . import clock
from .entries import ErrorOrigin, GroupProgress, Item, LaunchBoundary, LaunchNotes, Log, LogEntry

_OPEN_RUNS = 64  # A part is offered to this many of the latest runs.
_DEFAULT_TIMEOUT = 600
_LONGEST_USUAL_TIMEOUT = 1800  # This is gloo's, and NCCL's before torch 2.2.
_ZONE_SLACK = 120


@dataclass
class LoggedRun:
    """What the logs say about one launch. While they are being sorted, it may be only a part."""

    reports: list[GroupProgress] = field(default_factory=list)
    entries: list[LogEntry] = field(default_factory=list)
    notes: list[LaunchNotes] = field(default_factory=list)
    timeout: float = 0
    time: int | None = None  # Of its first timeout if it has one, and else of its first event.

    # The rest serves to tell launches apart.
    # For each of its files: how many certain cuts, and how many summaries, came before it.
    files: dict[str, tuple[int, int]] = field(default_factory=dict)
    hangs: dict[int | None, set[tuple[object, ...]]] = field(default_factory=dict)  # By speaker.
    calls: set[tuple[int | None, str, object]] = field(default_factory=set)  # These timed out.
    # The process that torchrun calls the root cause, by the first rank of its node.
    root_causes: dict[int, int | None] = field(default_factory=dict)

    @property
    def has_hung(self) -> bool:
        return any(report.stuck is not None for report in self.reports)

    def add(self, item: Item) -> None:
        if isinstance(item, GroupProgress):
            self._add_report(item)
        elif isinstance(item, LogEntry):
            self.entries.append(item)
            self.time = self.time or item.event.time
            if item.event.noticed_first and (node := _first_rank_of_node(item)) is not None:
                self.root_causes[node] = item.speaker.pid
        elif isinstance(item, LaunchNotes):
            self.notes.append(item)

    def _add_report(self, report: GroupProgress) -> None:
        if report.time and not self.reports:
            self.time = report.time
        self.time = self.time or report.time
        self.reports.append(report)
        self.timeout = max(self.timeout, report.timeout)
        if report.timed_out:
            self.calls.add((report.stuck, report.op, report.sizes))
            if not report.echo:
                self.hangs.setdefault(report.speaker, set()).add(report.work)

    def absorb(self, part: LoggedRun) -> None:
        self.files |= part.files
        items: list[Item] = [*part.reports, *part.entries, *part.notes]
        for item in items:
            self.add(item)

    def seconds_from(self, other: LoggedRun) -> int:
        """Return the time between two parts, or 0 if either has no time."""
        if not self.time or not other.time:
            return 0
        return abs(self.time - other.time)


def split_runs(logs: Sequence[Log]) -> list[LoggedRun]:
    """Return a run for each launch that shows any sign of failure, the earliest first."""
    timed: list[clock.Timed] = []
    for log in logs:
        timed += _timed(log)
    clock.align(timed)

    parts: list[LoggedRun] = []
    for log in logs:
        parts += _parts(log)
    order = {id(part): position for position, part in enumerate(parts)}

    runs: list[LoggedRun] = []
    for part in sorted(parts, key=_turn_to_join):
        fitting = [run for run in reversed(runs[-_OPEN_RUNS:]) if not _contradict(run, part)]
        if part.reports or part.entries:
            if fitting:
                min(fitting, key=lambda run: _distance(run, part)).absorb(part)
            else:
                runs.append(part)
            continue
        # Start-up lines belong to a run only if it is the only one that they could belong to.
        same_file = [run for run in fitting if not run.files.keys().isdisjoint(part.files)]
        if same_file:
            same_file[0].notes += part.notes
        elif fitting and len(runs) == 1:
            fitting[0].notes += part.notes

    file_order = {log.name: position for position, log in enumerate(logs)}
    for run in runs:
        run.entries.sort(key=lambda entry: (file_order[entry.file], entry.position))
    runs.sort(key=lambda run: order[id(run)])
    if all(run.time for run in runs):
        runs.sort(key=lambda run: run.time or 0)
    return runs


def _turn_to_join(part: LoggedRun) -> tuple[bool, bool, bool, int]:
    """Return a key that sorts the parts into the order in which they are joined.

    Timeouts say the most about which launch they are of, so they begin the runs. Parts without a
    failure only join, and do so last.
    """
    return not part.reports, not part.entries, not part.time, part.time or 0


def _timed(log: Log) -> Iterator[clock.Timed]:
    for item in log.items:
        if isinstance(item, GroupProgress):
            yield item
        elif isinstance(item, LogEntry):
            yield item.event


def _parts(log: Log) -> Iterator[LoggedRun]:
    """Yield the parts of one file, cut wherever a new launch certainly or possibly begins.

    Each part notes how many certain cuts came before it. That is how `_contradict` later knows
    which parts of a file may be joined again.
    """
    items = log.items
    certain = {
        *_starts_after_failures(items),
        *_progress_after_ends(items),
        *_second_failures(items),
    }
    certain |= set(_second_exceptions(items, certain))
    cuts = sorted({0, len(items), *certain, *_possible_cuts(items)})
    relaunches = summaries = 0
    for start, end in pairwise(cuts):
        relaunches += start in certain
        part = LoggedRun(files={log.name: (relaunches, summaries)})
        for item in items[start:end]:
            part.add(item)
            summaries += item is LaunchBoundary.SUMMARY
        yield part


def _starts_after_failures(items: Sequence[Item]) -> Iterator[int]:
    """Yield where a launcher starts again.

    Every node of a job prints a start, so one counts only if the launch before it has failed or
    has got as far as setting up NCCL.
    """
    has_run = False
    for index, item in enumerate(items):
        if item is LaunchBoundary.START and has_run:
            yield index
            has_run = False
        elif isinstance(item, LaunchNotes):
            has_run |= item.largest_group > 0
        elif isinstance(item, LogEntry):
            has_run |= not item.event.maybe_caught or item.origin is ErrorOrigin.SCRIPT
        elif isinstance(item, GroupProgress):
            has_run = True


def _progress_after_ends(items: Sequence[Item]) -> Iterator[int]:
    """Yield where training goes on after a launcher has reported the job's end.

    In a log of several nodes that shows nothing, since the other nodes write out their buffers as
    they fail. Nor does it before the launcher's report, while its ranks save a checkpoint.
    """
    for item in items:
        if isinstance(item, LaunchNotes) and item.all_nodes:
            return
        if isinstance(item, LogEntry) and item.speaker.task is not None:
            return
    has_ended = False
    for index, item in enumerate(items):
        if item is LaunchBoundary.PROGRESS and has_ended:
            yield index
        if isinstance(item, LogEntry):
            is_launchers_last = item.origin is ErrorOrigin.LAUNCHER
            has_ended = is_launchers_last or item.event.kind is LogEventKind.EXITED


def _second_exceptions(items: Sequence[Item], cuts: Collection[int]) -> Iterator[int]:
    """Yield where a launch ends, if a rank that an exception has ended raises another."""
    ended_by: dict[int, object] = {}  # By rank.
    end = 0  # The index after the latest item that belongs to those exceptions.
    for index, item in enumerate(items):
        if index in cuts:
            ended_by.clear()
        if not isinstance(item, LogEntry):
            continue
        rank = item.speaker.rank
        likeness = item.event.likeness
        is_fatal = item.origin is ErrorOrigin.SCRIPT and item.event.kind in OWN_FAULTS
        if rank is not None and is_fatal and not item.own_progress:
            if ended_by.get(rank, likeness) != likeness:
                yield end
                ended_by.clear()
            ended_by[rank] = likeness
            end = index + 1
        elif item.is_ending or item.event.kind in PEER_FAILURES:
            end = index + 1


@dataclass
class _NodeFailure:
    """torchrun's report that its node has failed: a line, a summary, or both."""

    end: int  # The index after the report's last item.
    launcher: int | None = None
    node: int | None = None  # It is known by its first rank.

    def is_of_same_node(self, other: _NodeFailure) -> bool:
        if self.node is not None and other.node is not None:
            return self.node == other.node
        return self.launcher is not None and self.launcher == other.launcher


def _second_failures(items: Sequence[Item]) -> Iterator[int]:
    """Yield where a launch ends, if a node that has reported its failure reports another.

    Nothing need mark the start of the next launch. Its first line is taken to be the one after
    what the launchers printed about this one.
    """
    earlier: list[_NodeFailure] = []
    for failure in _failures(items):
        if any(failure.is_of_same_node(each) for each in earlier):
            yield _after_endings(items, max(each.end for each in earlier))
            earlier.clear()
        earlier.append(failure)


def _failures(items: Sequence[Item]) -> list[_NodeFailure]:
    """Return the failures that torchrun has reported, each once.

    torchrun tells of a failure in a line, which has the process id and the local rank, and then in
    a summary, which also has the rank. The two are joined here, since they would otherwise look
    like a node that failed twice.
    """
    failures: list[_NodeFailure] = []
    awaiting_summary: dict[tuple[int | None, int | None], _NodeFailure] = {}
    listed: dict[tuple[object, ...], _NodeFailure] = {}  # A summary may be printed twice.
    for index, item in enumerate(items):
        if not isinstance(item, LogEntry) or not item.is_from_torchrun:
            continue
        speaker = item.speaker
        node = _first_rank_of_node(item)
        if node is None:
            failure = _NodeFailure(index + 1, item.launcher)
            same = listed.setdefault((speaker, item.event.time), failure)
            if same is failure:
                awaiting_summary[speaker.pid, speaker.local] = failure
                failures.append(failure)
            continue

        # The line may name another rank than the summary's root cause, but then it is listed too.
        known = awaiting_summary.pop((speaker.pid, speaker.local), None)
        if known:
            listed[node,] = known
        if not item.event.noticed_first:
            continue
        known = listed.pop((node,), None) or listed.get((speaker, item.event.time))
        if known is None:
            known = _NodeFailure(index + 1)
            failures.append(known)
        known.node = node
        known.end = index + 1
        listed[speaker, item.event.time] = known
    return failures


def _first_rank_of_node(entry: LogEntry) -> int | None:
    rank = entry.speaker.rank
    local = entry.speaker.local
    if rank is None or local is None:
        return None
    return rank - local


def _after_endings(items: Sequence[Item], index: int) -> int:
    """Return the index of the next item that is not an outer launcher's word on the same end."""
    while index < len(items):
        item = items[index]
        is_outer = isinstance(item, LogEntry) and item.is_ending and not item.is_from_torchrun
        is_routine = isinstance(item, LaunchNotes) and item.all_nodes and not item.stopped
        if not is_outer and not is_routine:
            break
        index += 1
    return index


def _possible_cuts(items: Sequence[Item]) -> Iterator[int]:
    """Yield where another launch may begin.

    That is at a report after a launcher's summary, where a rank hangs anew, and at a gap in time as
    long as the timeout. A cut too many does little harm, because the parts are joined again unless
    they contradict each other.
    """
    previous = 0  # The index of the latest item that has a time, or that is a report.
    previous_time = None
    timeout = 0.0
    hangs: dict[tuple[object, ...], GroupProgress] = {}
    has_ended = has_summary = False
    for index, item in enumerate(items):
        has_summary |= item is LaunchBoundary.SUMMARY
        if isinstance(item, GroupProgress) and not item.echo and not item.witness:
            time = item.time
            timeout = item.timeout or timeout
            key = item.rank, item.place, item.group
            is_cut = has_summary or (item.timed_out and _hangs_anew(hangs.get(key), item))
        elif isinstance(item, LogEntry) and item.event.time:
            time = item.event.time
            is_cut = False
        else:
            has_ended |= isinstance(item, LogEntry) and item.is_ending
            continue

        # The next launch has to hang for a whole timeout before it can report. But a job that has
        # hung may be left for hours before anything ends it.
        is_end_at_last = isinstance(item, LogEntry) and item.is_ending and not has_ended
        if time and previous_time and not is_end_at_last:
            is_cut |= abs(time - previous_time) >= (timeout or _DEFAULT_TIMEOUT)
        if is_cut:
            yield _after_aftermath(items, previous, index)
            hangs.clear()
            has_ended = has_summary = False

        previous = index
        previous_time = time or previous_time
        if isinstance(item, LogEntry):
            has_ended |= item.is_ending
        elif item.timed_out:
            hangs[key] = item


def _hangs_anew(first: GroupProgress | None, second: GroupProgress) -> bool:
    """Return whether a rank's second timeout is of another hang than its first."""
    if first is None or first.rank is None or first.group is None:
        return False  # It may be another process, or another group.
    # A watchdog that is told not to abort goes on to report the ops queued behind the first.
    return not (first.stuck or 0) < (second.stuck or 0) <= (first.issued or 0)


def _after_aftermath(items: Sequence[Item], earlier: int, later: int) -> int:
    """Return where to cut between two items.

    The items between them have no time. Ends and echoes go with the earlier one, and a traceback
    goes with the death that follows it.
    """
    for index in reversed(range(earlier + 1, later)):
        item = items[index]
        is_ending = isinstance(item, LogEntry) and item.is_ending
        if is_ending or item is LaunchBoundary.SUMMARY or isinstance(item, GroupProgress):
            return index + 1
    return min(earlier + 1, later)


def _contradict(run: LoggedRun, part: LoggedRun) -> bool:
    """Return whether two parts cannot be of one launch."""
    shared_files = run.files.keys() & part.files.keys()
    if _repeats_hangs(run, part) and not run.seconds_from(part):
        return False  # The same lines were pasted twice.
    if any(run.files[file][0] != part.files[file][0] for file in shared_files):
        return True
    for node in run.root_causes.keys() & part.root_causes.keys():
        if run.root_causes[node] != part.root_causes[node]:
            return True

    gap = run.seconds_from(part)
    if not (run.reports and part.reports):
        return gap > longest_lag(max(run.timeout, part.timeout) or _LONGEST_USUAL_TIMEOUT)

    has_summary_between = any(run.files[file][1] != part.files[file][1] for file in shared_files)
    if has_summary_between and gap > _DEFAULT_TIMEOUT:
        return True
    share_a_call = not run.calls.isdisjoint(part.calls)
    # The nodes may be in different time zones, but in one file the gap alone does not show it.
    is_zones = clock.may_be_time_zones(gap, _ZONE_SLACK) and (share_a_call or not shared_files)
    if gap > longest_lag(max(run.timeout, part.timeout) or _DEFAULT_TIMEOUT) and not is_zones:
        return True
    if run.hangs and part.hangs and {None} in (set(run.hangs), set(part.hangs)):
        return not share_a_call  # One of them does not say who hung.
    # In one launch, a rank hangs once.
    hung_in_both = run.hangs.keys() & part.hangs.keys()
    return any(run.hangs[rank].isdisjoint(part.hangs[rank]) for rank in hung_in_both)


def _repeats_hangs(run: LoggedRun, part: LoggedRun) -> bool:
    """Return whether the part has hangs, and the run has all of them already."""
    for speaker, calls in part.hangs.items():
        if not calls <= run.hangs.get(speaker, set()):
            return False
    return bool(part.hangs)


def _distance(run: LoggedRun, part: LoggedRun) -> tuple[int, bool, bool]:
    """Return a value that is least for the run which a part fits best."""
    numbers = {number for number, _, _ in run.calls}
    is_elsewhere = numbers.isdisjoint(number for number, _, _ in part.calls)
    is_next_to_it = any(run.files.get(file) == place for file, place in part.files.items())
    return run.seconds_from(part), is_elsewhere, not is_next_to_it
