"""Turns one run's reports into records, working out its groups on the way.

`[rank5]:` is a global rank, and `[Rank 1]` a place in a group that the same line does not name.
Groups are nearly always evenly spaced, so two such pairs place the members that never spoke.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..._model import backends
from ..._model.events import Sign
from ..._model.findings import Caveat, Remark
from ..._model.records import DEFAULT_GROUP, TRANSFERS, UNKNOWN_OP, Collective, Group
from ..._model.run import Ending, Evidence, RankLog, Run, Status
from ..._model.text import shortened
from ..calls import CallHistory, call, implied_size, world_size
from .events import events_of, workers_seen
from .facts import Report
from .runs import Story

_UNNAMED = "unnamed"
_WIDEST_SPREAD = 100  # Members of one group do not time out this many collectives apart.


@dataclass
class _Circle:
    """The reports about one group."""

    name: str
    reports: list[Report]
    size: int | None = None
    fragment: bool = False  # Only a guess holds these together, so it implies no other members.

    @property
    def places(self) -> dict[int, int]:
        """Global ranks, by place in the group."""
        return _places(self.reports)

    @property
    def needed(self) -> int:
        return max(report.local or 0 for report in self.reports) + 1

    def members(self, size: int) -> dict[int, int]:
        places = self.places
        if self.fragment:
            return places or {r.local: r.local for r in self.reports if r.local is not None}
        if all(place == rank for place, rank in places.items()) and places.keys() != {0}:
            return {place: place for place in range(size)}
        if len(places) > 1:
            (low, first), (high, last) = min(places.items()), max(places.items())
            step = (last - first) // (high - low)
            start = first - low * step
            even = all(rank == start + place * step for place, rank in places.items())
            if even and start >= 0 and step > 0:
                return {place: start + place * step for place in range(size)}
        return places


def _places(reports: Sequence[Report]) -> dict[int, int]:
    return {r.local: r.rank for r in reports if r.local is not None and r.rank is not None}


def log_evidence(story: Story, given_size: int | None) -> Run:
    run = Run([], backend=backends.NCCL.name, ending=Ending.POSTMORTEM, evidence=Evidence("log"))
    run.evidence.environment = _environment(story)
    run.evidence.events = events = events_of(story)
    run.timeout = story.timeout or max((event.timed_out_after for event in events), default=0)
    if story.warnings and not any(event.sign is Sign.NETWORK_ERROR for event in events):
        host, text, *_ = story.warnings[0]
        run.evidence.remarks.append(Remark(Caveat.NCCL_WARNED, values=(host or "a host", text)))
    seen = [
        rank for event in events for rank in (event.rank or 0, *event.named, *event.fingerprints)
    ]
    seen += [workers_seen(story) - 1, *(launch.highest_rank for launch in story.launches)]
    stated = max((launch.largest_group for launch in story.launches), default=0)
    sizes = {name: n for launch in story.launches for name, n in launch.group_sizes.items()}
    stated = max(stated, sizes.get("0", 0))
    if not any(report.stuck is not None for report in story.reports):
        run.size = world_size(max(max(seen) + 1, stated, 1), given_size)
        run.ranks = [RankLog(rank, Status.UNHEARD) for rank in range(run.size)]
        return run
    if not all(report.numbered for report in story.reports):
        run.evidence.numbered = False
        run.evidence.doubts.append(Remark(Caveat.LOG_LACKS_NUMBERS))
    reports = _distinct(story.reports)
    if named := [report for report in reports if report.local is not None]:
        reports = named
    else:
        run.evidence.anonymous = True
        for report in reports:
            report.rank = report.local = 0
    world_size(max(max(r.rank or 0, r.local or 0) for r in reports) + 1, None)
    circles = list(_circles(reports, run))
    for circle in circles:
        told = [report.witness.group_size for report in circle.reports if report.witness]
        implied = implied_size(_record(report, "") for report in circle.reports)
        claims = (sizes.get("0" if circle.name == DEFAULT_GROUP else circle.name), implied, *told)
        circle.size = next((size for size in claims if size and size >= circle.needed), None)
        world_size(circle.size or 0, None)
    seen += [rank for c in circles for rank in c.members(c.size or c.needed).values()]
    largest = max(circle.size or 0 for circle in circles)
    run.size = world_size(max(max(seen, default=0) + 1, stated, largest), given_size)
    certain = given_size is not None or stated == run.size

    histories: dict[int, CallHistory] = {}
    for circle in circles:
        if _is_world(circle, circles, run.size):
            members = {rank: rank for rank in range(run.size)}
            circle.size = run.size if certain or circle.size == run.size else None
            if circle.name == _UNNAMED and all(c.name != DEFAULT_GROUP for c in circles):
                circle.name = DEFAULT_GROUP
        else:
            members = circle.members(circle.size or circle.needed)
        if members:
            _add_group(run, circle, members, histories)
    run.ranks = [
        histories[rank].log if rank in histories else RankLog(rank, Status.UNHEARD)
        for rank in range(run.size)
    ]
    _doubt_distant_times(run)
    return run


def _doubt_distant_times(run: Run) -> None:
    times = run.evidence.began.values()
    if times and (gap := max(times) - min(times)) >= max(run.timeout, 120):
        run.evidence.doubts.append(Remark(Caveat.TIMES_FAR_APART, values=(gap / 60,)))


def _environment(story: Story) -> dict[str, str]:
    settings: dict[str, dict[str, None]] = {}
    for launch in story.launches:
        for name, values in launch.settings.items():
            settings.setdefault(name, {}).update(values)
    # torch repeats NCCL's version without the build, and NCCL the plugin's name without a version.
    if versioned := {v: None for v in settings.get("plugin", ()) if v.startswith("aws-ofi-nccl")}:
        settings["plugin"] = versioned
    for value in list(settings.get("nccl", ())):
        if "+" in value:
            settings["nccl"].pop(value.partition("+")[0], None)
    return {name: shortened(list(values)) for name, values in settings.items()}


def _distinct(reports: Sequence[Report]) -> list[Report]:
    """Less the echoes of messages that are there themselves, which may have lost their prefix."""
    originals: dict[tuple[object, ...], list[Report]] = {}
    for report in sorted(reports, key=lambda report: (report.echo, report.rank is None)):
        if report.timed_out:
            same = originals.setdefault(report.work[:-1], [])
            if not same or not report.echo or (same[0].echo and report.rank is not None):
                same.append(report)
            elif len(same) == 1 and same[0].group is None:
                same[0].group, same[0].label = report.group, report.label
    kept = {id(report) for same in originals.values() for report in same}
    return [report for report in reports if not report.timed_out or id(report) in kept]


def _circles(reports: list[Report], run: Run) -> Iterator[_Circle]:
    by_name: dict[str, list[Report]] = {}
    own = [report for report in reports if not report.witness]
    for report in own:
        if report.group is not None:
            default = report.group == "0" or report.label == "default_pg"
            by_name.setdefault(DEFAULT_GROUP if default else report.group, []).append(report)
    # A timeout whose next line is lost belongs to the one group that is stuck at its number.
    stuck_at: dict[int | None, set[str]] = {}
    for name, some in by_name.items():
        for report in some:
            stuck_at.setdefault(report.stuck, set()).add(name)
    hung = {name for number, names in stuck_at.items() if number is not None for name in names}
    offsets = {
        name: {rank - at for at, rank in _places(some).items()} for name, some in by_name.items()
    }
    for report in own:
        if report.group is None:
            names = stuck_at.get(report.stuck) or hung or set(offsets)
            if report.rank is not None:
                offset = report.rank - (report.local or 0)
                names = {n for n in names if offset in offsets[n] or len(offsets[n]) != 1}
            by_name.setdefault(min(names) if len(names) == 1 else _UNNAMED, []).append(report)
    circles = [circle for name, some in by_name.items() for circle in _apart(name, some, run)]
    homes = {id(report): circle for circle in circles for report in circle.reports}
    for report in reports:
        if report.witness:
            if not circles:
                circles.append(_Circle(_UNNAMED, []))
            if home := homes.get(id(report.witness), circles[0] if len(circles) == 1 else None):
                home.reports.append(report)
    if any(not c.places and c.name not in (DEFAULT_GROUP, _UNNAMED) for c in circles):
        run.evidence.remarks.append(Remark(Caveat.LOG_LACKS_GLOBAL_RANKS))
    return iter(circles)


def _apart(name: str, reports: list[Report], run: Run) -> list[_Circle]:
    """Old versions number groups in each process, or not at all, so one name may cover several."""
    pairs = {(r.local, r.rank) for r in reports if r.local is not None and r.rank is not None}
    parts: dict[object, list[Report]] = {}
    if len({place for place, _ in pairs}) < len(pairs) or len({r for _, r in pairs}) < len(pairs):
        step = _spacing(pairs)
        for report in reports:
            if report.rank is not None:
                parts.setdefault(report.rank - (report.local or 0) * step, []).append(report)
        run.evidence.doubts.append(Remark(Caveat.GROUPS_GUESSED))
    elif not pairs and _speak_twice(reports):
        for report in reports:
            parts.setdefault((report.stuck, report.op, report.sizes), []).append(report)
        if not run.evidence.anonymous:
            run.evidence.doubts.append(Remark(Caveat.GROUPS_MIXED))
    elif name == _UNNAMED and len({report.stuck for report in reports}) > 1:
        run.evidence.doubts.append(Remark(Caveat.NUMBERS_OF_UNNAMED_GROUPS))
        if len(clusters := _by_number(reports)) > 1:
            return [_Circle(f"?{n}", some, fragment=True) for n, some in enumerate(clusters, 1)]
    if len(parts) < 2:
        return [_Circle(name, reports)]
    stem = "" if name in (DEFAULT_GROUP, _UNNAMED) else name
    return [_Circle(f"{stem}?{n}", some) for n, some in enumerate(parts.values(), 1)]


def _by_number(reports: Sequence[Report]) -> list[list[Report]]:
    clusters: list[list[Report]] = []
    for report in sorted(reports, key=lambda report: report.stuck or 0):
        if not clusters or (report.stuck or 0) - (clusters[-1][-1].stuck or 0) > _WIDEST_SPREAD:
            clusters.append([])
        clusters[-1].append(report)
    return clusters


def _speak_twice(reports: Sequence[Report]) -> bool:
    calls = {(r.local, r.stuck, r.op, r.sizes) for r in reports if r.timed_out}
    return len({each[:2] for each in calls}) < len(calls)


def _spacing(pairs: set[tuple[int, int]]) -> int:
    """The distance between members that explains the pairs with the fewest groups."""
    lowest: dict[int, int] = {}
    for place, rank in sorted(pairs, reverse=True):
        lowest[place] = rank
    (low, first), *others = sorted(lowest.items())
    steps = {1, *(max(1, (rank - first) // (place - low)) for place, rank in others[:8])}
    return min(sorted(steps), key=lambda step: len({rank - at * step for at, rank in pairs}))


def _is_world(circle: _Circle, circles: Sequence[_Circle], size: int) -> bool:
    if circle.fragment or any(place != rank for place, rank in circle.places.items()):
        return False
    if circle.name == DEFAULT_GROUP or circle.size is not None:
        return circle.name == DEFAULT_GROUP or circle.size == size
    return 2 * circle.needed > size or (circle.name == _UNNAMED and len(circles) == 1)


def _record(report: Report, group: str) -> Collective:
    op, (numel_in, numel_out) = report.op, report.sizes
    if op == UNKNOWN_OP and report.timed_out:  # COALESCED, which only its sizes tell more of.
        if not numel_in or not numel_out:
            return Collective("recv", group, stack=report.stack, batched=True)
        op = "all_gather" if numel_in < numel_out else "reduce_scatter"
        op = "all_reduce" if numel_in == numel_out else op
    # Which of a scatter's two sizes is the root's depends on the version.
    return call(op, group, (None, None) if op == "scatter" else report.sizes, None, report.stack)


def _add_group(
    run: Run, circle: _Circle, members: dict[int, int], histories: dict[int, CallHistory]
) -> None:
    name = circle.name
    label = next((report.label for report in circle.reports if report.label), "")
    if "?" in name:
        label = label or f"unnamed {name.rpartition('?')[2]}"
    run.evidence.least_sizes[name] = len(members) + 1 if circle.fragment else circle.needed
    run.groups[name] = Group(name, tuple(dict.fromkeys(members.values())), label)
    if circle.size:
        run.evidence.sizes[name] = circle.size
    by_rank: dict[int, list[Report]] = {}
    for report in circle.reports:
        if report.local in members:
            by_rank.setdefault(members[report.local], []).append(report)
    timeouts = [(r.stuck or 0, _record(r, name)) for r in circle.reports if r.timed_out]
    numbers = Counter(number for number, record in timeouts if record.op not in TRANSFERS)
    # A status gives the number of the last op, and transfers have a count of their own.
    transfers = any(record.op in TRANSFERS for _, record in timeouts)
    earliest, latest = min(numbers, default=0), max(numbers, default=0)
    overtaken = any(r.timed_out and (r.completed or 0) >= (r.stuck or 0) for r in circle.reports)
    doubted = []
    for rank, some in by_rank.items():
        report = min(some, key=_trust)
        if report.witness and report.stuck and numbers and report.stuck > earliest:
            # A desync report names the last op that was enqueued, not the one that is stuck.
            report = replace(report, stuck=earliest, op=UNKNOWN_OP)
        elif numbers and not report.timed_out and not report.witness:
            # No rank is through a collective after the one that its peers are all stuck in.
            reached = report.completed or 0
            if reached > latest or (overtaken and reached == latest):
                doubted.append(rank)
                report = replace(report, stuck=None, issued=earliest - 1)
        history = histories.setdefault(rank, CallHistory(rank))
        record = _record(report, name)
        if transfers and not report.timed_out:
            continue
        if report.stuck is None:
            history.reach(name, report.issued or 0)
            continue
        if report.time and report.ran is not None:
            run.evidence.began[name, rank] = report.time - report.ran / 1000
        waits = history.log.waits_in
        if record.op in TRANSFERS:
            history.wait_in([*waits, history.add_transfer(record)])
            continue
        history.wait_in([*waits, history.add(record, max(report.stuck, 1))])
        issued = max(each.issued or 0 for each in some)
        history.reach(name, min(issued, latest))
    if doubted:
        run.evidence.doubts.append(Remark(Caveat.NUMBER_OF_A_TRANSFER, tuple(sorted(doubted))))


def _trust(report: Report) -> tuple[object, ...]:
    """A rank's own timeout before its status before hearsay; then the first op that is stuck."""
    vague = report.op == UNKNOWN_OP, None in report.sizes
    return not report.timed_out, bool(report.witness), report.stuck is None, report.stuck, vague
