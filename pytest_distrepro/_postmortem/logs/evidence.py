"""Makes the `Run` that the rules are given, out of what the logs say about one launch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ..._model import backends
from ..._model.events import LogEventKind
from ..._model.findings import Caveat, Remark
from ..._model.records import DEFAULT_GROUP
from ..._model.run import Ending, Evidence, RankLog, Run, Status
from ..._model.text import shortened
from ..calls import CallHistory, world_size
from .endings import events_of, name_by_elimination
from .entries import Log
from .groups import UNNAMED, add_group, find_groups, without_echoes
from .launches import LoggedRun, split_runs
from .ranks import ranks_logged_elsewhere, workers_seen

_LEAST_DOUBTFUL_GAP = 120  # In seconds. Hosts' clocks differ by less.


def runs_of(logs: Sequence[Log], given_size: int | None) -> list[tuple[str, Run]]:
    """Return a name and a run for each launch in the logs that has failed."""
    failed = []
    for logged in split_runs(logs):
        run = run_of(logged, given_size)
        if logged.has_hung or run.evidence.events:
            failed.append((shortened(list(logged.files)), run))

    totals = Counter(files for files, _ in failed)
    seen: Counter[str] = Counter()
    named = []
    for files, run in failed:
        seen[files] += 1
        name = files
        if totals[files] > 1:
            name += f", run {seen[files]} of {totals[files]}"
        named.append((name, run))
    return named


def run_of(logged: LoggedRun, given_size: int | None) -> Run:
    """Return the run of one launch. `given_size` is the job's size, if the user has said it.

    Only a job that hung has calls, since those come from the watchdogs' reports. A rank that has no
    history of calls is `UNHEARD`, even if some event names it.
    """
    events = events_of(logged)
    evidence = Evidence("log", events=events, environment=_environment(logged))
    run = Run([], backend=_backend(logged), ending=Ending.POSTMORTEM, evidence=evidence)
    evidence.timeout = logged.timeout or max((event.timed_out_after for event in events), default=0)
    _add_nccl_warning(evidence, logged)

    histories: dict[int, CallHistory] = {}
    if logged.has_hung:
        _add_calls(run, logged, given_size, histories)
    else:
        run.size = world_size(_least_size(run, logged), given_size)
    for rank in range(run.size):
        if rank in histories:
            run.ranks.append(histories[rank].log)
        else:
            run.ranks.append(RankLog(rank, Status.UNHEARD))

    _weigh_silences(run, logged)
    times = evidence.began.values()
    if times and (gap := max(times) - min(times)) >= max(evidence.timeout, _LEAST_DOUBTFUL_GAP):
        evidence.doubts.append(Remark(Caveat.TIMES_FAR_APART, values=(gap / 60,)))
    return run


def _add_nccl_warning(evidence: Evidence, logged: LoggedRun) -> None:
    """Add a remark on NCCL's first warning, unless a network error is an event already."""
    if any(event.kind is LogEventKind.NETWORK_ERROR for event in evidence.events):
        return
    for notes in logged.notes:
        if warning := notes.warning:
            host = warning.host or "a host"
            evidence.remarks.append(Remark(Caveat.NCCL_WARNED, values=(host, warning.text)))
            return


def _backend(logged: LoggedRun) -> str:
    """Return gloo if only that shows in the log. Most jobs use NCCL, so it is the default."""
    shows_nccl = logged.reports or any(notes.settings for notes in logged.notes)
    if any(notes.uses_gloo for notes in logged.notes) and not shows_nccl:
        return backends.GLOO.name
    return backends.NCCL.name


def _stated_sizes(logged: LoggedRun) -> tuple[int, dict[str, int]]:
    """Return the job's size, or 0 if no line states it, and the sizes of the groups by name."""
    sizes: dict[str, int] = {}
    for notes in logged.notes:
        sizes |= notes.group_sizes
    if "0" in sizes:
        sizes[DEFAULT_GROUP] = sizes["0"]
    largest = max((notes.largest_group for notes in logged.notes), default=0)
    return max(largest, sizes.get(DEFAULT_GROUP, 0)), sizes


def _least_size(run: Run, logged: LoggedRun) -> int:
    """Return how many ranks the job must have had, going by all but the watchdogs' reports."""
    ranks = [0, workers_seen(logged) - 1]
    for notes in logged.notes:
        ranks.append(notes.highest_rank)
    for event in run.evidence.events:
        ranks += [event.rank or 0, *event.named, *event.fingerprints]
    stated, _ = _stated_sizes(logged)
    return max(max(ranks) + 1, stated)


def _add_calls(
    run: Run, logged: LoggedRun, given_size: int | None, histories: dict[int, CallHistory]
) -> None:
    """Set the run's size and groups, and fill `histories` with the calls that the ranks were in."""
    evidence = run.evidence
    if not all(report.numbered for report in logged.reports):
        evidence.numbered = False
        evidence.doubts.append(Remark(Caveat.LOG_LACKS_NUMBERS))
    reports = without_echoes(logged.reports)
    if placed := [report for report in reports if report.place is not None]:
        reports = placed
    else:
        evidence.anonymous = True
        for report in reports:
            report.rank = report.place = 0
    # This refuses an absurd rank before any list of that length is made.
    highest = max(max(report.rank or 0, report.place or 0) for report in reports)
    world_size(highest + 1, None)

    stated, sizes = _stated_sizes(logged)
    groups = find_groups(reports, evidence)
    least = _least_size(run, logged)
    for group in groups:
        group.find_size(sizes.get(group.name))
        world_size(group.size or 0, None)
        least = max(least, group.size or 0, max(group.members().values(), default=0) + 1)
    run.size = world_size(least, given_size)
    is_size_certain = given_size is not None or stated == run.size

    for group in groups:
        members = group.members()
        if group.is_world(run.size, is_alone=len(groups) == 1):
            members = {rank: rank for rank in range(run.size)}
            if is_size_certain or group.size == run.size:
                group.size = run.size
            else:
                group.size = None
            if group.name == UNNAMED and all(each.name != DEFAULT_GROUP for each in groups):
                group.name = DEFAULT_GROUP
        if members:
            add_group(run, group, members, histories)


def _weigh_silences(run: Run, logged: LoggedRun) -> None:
    """Set apart the ranks whose log is elsewhere, and see whether a silent one left an error."""
    evidence = run.evidence
    heard = {log.rank for log in run.ranks if log.status is not Status.UNHEARD}
    heard |= {event.rank for event in evidence.events if event.rank is not None}
    has_waited = logged.has_hung or any(e.kind is LogEventKind.TIMED_OUT for e in evidence.events)
    if not heard or evidence.anonymous:
        return
    evidence.elsewhere = ranks_logged_elsewhere(logged, heard, run.size)
    if evidence.elsewhere and has_waited:
        ranks = tuple(sorted(evidence.elsewhere))
        evidence.remarks.append(Remark(Caveat.LOGGED_ELSEWHERE, ranks))

    if logged.has_hung:
        timed_out = {log.rank for log in run.ranks if log.status is not Status.UNHEARD}
        silent = set(range(run.size)) - timed_out - evidence.elsewhere
        # Unless the size is stated, the rank that raised may be a higher one that left no trace.
        if silent or _stated_sizes(logged)[0] or workers_seen(logged) >= run.size:
            name_by_elimination(evidence.events, silent)


def _environment(logged: LoggedRun) -> dict[str, str]:
    """Return the versions and settings that the logs state, each with all of its values."""
    settings: dict[str, dict[str, None]] = {}
    for notes in logged.notes:
        for name, values in notes.settings.items():
            settings.setdefault(name, {}).update(values)
    # NCCL repeats its plugin's name without a version, and torch NCCL's version without the build.
    plugins = [value for value in settings.get("plugin", ()) if value.startswith("aws-ofi-nccl")]
    if plugins:
        settings["plugin"] = dict.fromkeys(plugins)
    for value in list(settings.get("nccl", ())):
        if "+" in value:
            settings["nccl"].pop(value.partition("+")[0], None)
    return {name: shortened(list(values)) for name, values in settings.items()}
