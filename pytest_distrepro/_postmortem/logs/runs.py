"""Sorts the reports and events of any number of log files into runs.

One file may hold several runs, as when a job is restarted, and one run may span a file per node.
So each file is cut wherever a run might have ended, and the pieces are joined again unless they
contradict each other: a rank hangs once in a run, and at about the time that the others do.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from ..._model.run import longest_lag
from ..._model.text import shortened
from .facts import Log, Report, Said, StartUp, Warned

_OPEN_RUNS = 64  # A piece is offered to this many of the latest runs.
_DEFAULT_TIMEOUT = 600
_LONGEST_USUAL_TIMEOUT = 1800  # gloo's, and NCCL's before torch 2.2.
_DAY, _ZONE_STEP, _ZONE_SLACK = 86400, 1800, 120


@dataclass
class Story:
    """What the logs say about one run."""

    files: dict[str, None] = field(default_factory=dict)
    reports: list[Report] = field(default_factory=list)
    said: list[Said] = field(default_factory=list)
    launches: list[StartUp] = field(default_factory=list)
    warnings: list[Warned] = field(default_factory=list)
    hangs: dict[int | None, set[tuple[object, ...]]] = field(default_factory=dict)  # By rank.
    numbers: set[int | None] = field(default_factory=set)
    works: set[tuple[object, ...]] = field(default_factory=set)
    attempts: dict[str, set[int]] = field(default_factory=dict)  # By file.
    deaths: set[int | None] = field(default_factory=set)
    time: int | None = None
    timeout: float = 0
    name: str = ""

    @property
    def longest_lag(self) -> float:
        return longest_lag(self.timeout or _DEFAULT_TIMEOUT)

    def add(self, report: Report) -> None:
        self.reports.append(report)
        self.attempts.setdefault(report.file, set()).add(report.attempt)
        self.time = self.time or report.time
        self.timeout = max(self.timeout, report.timeout)
        if report.timed_out:
            self.numbers.add(report.stuck)
            self.works.add((report.stuck, report.op, report.sizes))
            if not report.echo:
                speaker = report.local if report.rank is None else report.rank
                self.hangs.setdefault(speaker, set()).add(report.work)

    def absorb(self, piece: Story) -> None:
        self.files |= piece.files
        self.said += piece.said
        self.deaths |= piece.root_causes()
        for said in piece.said[:1]:
            self.attempts.setdefault(said.file, set()).add(said.attempt)
        self.warnings += piece.warnings
        self.launches += piece.launches
        for report in piece.reports:
            self.add(report)

    def root_causes(self) -> set[int | None]:
        """A rank is torchrun's root cause once in a run."""
        return {said.speaker.rank for said in self.said if said.event.noticed_first} - {None}

    def contradicts(self, piece: Story) -> bool:
        apart, _ = _distance(self, piece)
        one_file = not self.files.keys().isdisjoint(piece.files)
        relaunched = one_file and self.reports[-1].launch != piece.reports[0].launch
        if relaunched and apart > _DEFAULT_TIMEOUT:
            return True
        if apart > max(self.longest_lag, piece.longest_lag):
            # Unless the nodes are in different time zones, which takes more than the gap to show.
            zones = apart <= _DAY and (apart + _ZONE_SLACK) % _ZONE_STEP <= 2 * _ZONE_SLACK
            if not zones or (one_file and self.works.isdisjoint(piece.works)):
                return True
        if self.hangs and piece.hangs and {None} in ({*self.hangs}, {*piece.hangs}):
            return self.works.isdisjoint(piece.works)
        return any(
            rank in self.hangs and self.hangs[rank].isdisjoint(works)
            for rank, works in piece.hangs.items()
        )


def split_runs(logs: Sequence[Log]) -> list[Story]:
    pieces = [piece for log in logs for piece in _pieces(log)]
    if all(piece.time for piece in pieces):
        pieces.sort(key=lambda piece: piece.time or 0)
    runs: list[Story] = []
    for piece in pieces:
        fitting = [run for run in runs[: -_OPEN_RUNS - 1 : -1] if not run.contradicts(piece)]
        if not fitting:
            runs.append(Story())
        min(fitting or runs[-1:], key=lambda run: _distance(run, piece)).absorb(piece)
    runs = [run for run in runs if any(report.stuck is not None for report in run.reports)]
    _place_episodes(logs, runs)
    if len(runs) == 1:  # Only then is it plain which run a file without failures belongs to.
        for log in logs:
            if log.name not in runs[0].files:
                runs[0].warnings += log.warnings.values()
                runs[0].launches += log.launches.values()
    names = [shortened(list(run.files)) for run in runs]
    total, seen = Counter(names), Counter[str]()
    for run, name in zip(runs, names, strict=True):
        seen[name] += 1
        run.name = f"{name}, run {seen[name]} of {total[name]}" if total[name] > 1 else name
    return runs


def _place_episodes(logs: Sequence[Log], runs: list[Story]) -> None:
    """Add each file's events to the run that they are nearest to, or make a run of them."""
    hung = {(report.file, report.attempt): run for run in runs for report in run.reports}
    episodes = [episode for log in logs for episode in _episodes(log)]
    # One that has a time, or more than a stray traceback, is the better start for a run.
    for episode in sorted(episodes, key=lambda each: (not each.time, not _is_failure(each))):
        first = episode.said[0]
        fitting = [run for run in runs[-_OPEN_RUNS:] if _fits(episode, run)]
        beside = hung.get((first.file, first.attempt))
        if beside and not (episode.time and beside.time):
            fitting = [beside]
        if not fitting and _is_failure(episode):
            runs.append(Story())
            fitting = runs[-1:]
        if fitting:
            run = min(fitting, key=lambda run: (_distance(run, episode)[0], run is not beside))
            if run is beside:
                episode.launches, episode.warnings = [], []  # It has them already.
            run.absorb(episode)
            run.time = run.time or episode.time
    if all(run.time for run in runs):
        runs.sort(key=lambda run: run.time or 0)


def _episodes(log: Log) -> Iterator[Story]:
    """The events of each attempt, cut wherever their times are far apart."""
    launches: dict[int, list[StartUp]] = {}
    for launch in log.launches.values():
        launches.setdefault(launch.attempt, []).append(launch)
    for attempt, some in groupby(log.said, key=lambda said: said.attempt):
        cuts = [Story({log.name: None})]
        untimed: list[Said] = []  # A traceback has no time, and belongs with the death after it.
        for said in some:
            untimed.append(said)
            if time := said.event.time:
                if abs(time - (cuts[-1].time or time)) > longest_lag(_LONGEST_USUAL_TIMEOUT):
                    cuts.append(Story({log.name: None}))
                cuts[-1].time = cuts[-1].time or time
                cuts[-1].said += untimed
                untimed = []
        cuts[-1].said += untimed
        cuts[-1].launches = list(launches.get(attempt, ()))
        cuts[-1].warnings = [] if log.attempt else list(log.warnings.values())
        yield from cuts


def _is_failure(episode: Story) -> bool:
    return not all(said.went_on for said in episode.said)


def _fits(episode: Story, run: Story) -> bool:
    lag = longest_lag(run.timeout or _LONGEST_USUAL_TIMEOUT)
    if _distance(run, episode)[0] > lag:
        return False
    first = episode.said[0]
    attempts = run.attempts.get(first.file, {first.attempt})
    return first.attempt in attempts and run.deaths.isdisjoint(episode.root_causes())


def _distance(run: Story, piece: Story) -> tuple[int, bool]:
    apart = abs(run.time - piece.time) if run.time and piece.time else 0
    return apart, run.numbers.isdisjoint(piece.numbers)


def _pieces(log: Log) -> list[Story]:
    starts = list(_starts(log.reports))
    pieces = [Story({log.name: None}) for _ in starts]
    if not pieces:
        return []

    def piece_at(position: int) -> Story:
        return pieces[bisect_right(starts, position) - 1]

    for position, report in enumerate(log.reports):
        piece_at(position).add(report)
    for (after, attempt), launch in log.launches.items():
        for position in (after, after - 1):
            if 0 <= position < len(log.reports) and log.reports[position].attempt == attempt:
                piece_at(position).launches.append(launch)
                break
    for warning in log.warnings.values():
        for position in (warning.position, warning.position - 1):
            if 0 <= position < len(log.reports) and log.reports[position].launch == warning.launch:
                piece_at(position).warnings.append(warning)
                break
    return pieces


def _starts(reports: Sequence[Report]) -> Iterator[int]:
    """The positions at which another run may begin."""
    previous: Report | None = None
    timeout = 0.0
    hangs: dict[tuple[int | None, int | None, str | None], Report] = {}
    for position, report in enumerate(reports):
        if previous and (report.echo or report.witness):
            continue
        timeout = report.timeout or timeout
        key = report.rank, report.local, report.group
        if (
            previous is None
            or _is_later(previous, report, timeout or _DEFAULT_TIMEOUT)
            or (report.timed_out and key in hangs and _hangs_anew(hangs[key], report))
        ):
            hangs.clear()
            yield position
        if report.timed_out:
            hangs[key] = report
        previous = report


def _is_later(previous: Report, report: Report, timeout: float) -> bool:
    if previous.time and report.time and previous.time != report.time:
        # The next run has to hang for a whole timeout before it can report.
        return abs(report.time - previous.time) >= timeout
    return previous.launch != report.launch


def _hangs_anew(first: Report, second: Report) -> bool:
    """A watchdog that is told not to abort goes on to report the ops queued behind the first."""
    if first.rank is None or first.group is None:
        return False  # It may be another process, or another group.
    return not (first.stuck or 0) < (second.stuck or 0) <= (first.issued or 0)
