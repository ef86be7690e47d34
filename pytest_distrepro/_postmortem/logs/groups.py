"""Infers a run's process groups from its watchdogs' reports, and makes records of the reports.

`[rank5]:` is a global rank, and `[Rank 1]` is a place in a group that the same line may not name.
Groups are nearly always evenly spaced, so two such pairs also place the members that never spoke.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..._model.findings import Caveat, Remark
from ..._model.records import DEFAULT_GROUP, TRANSFERS, UNKNOWN_OP, Collective, Group
from ..._model.run import Evidence, Run
from ..calls import CallHistory, call, implied_size
from .entries import GroupProgress

UNNAMED = "unnamed"
_WIDEST_SPREAD = 100  # Members of one group do not time out this many collectives apart.


@dataclass
class LoggedGroup:
    """The watchdogs' reports about one group, from which its size and members are inferred.

    A *place* is a member's rank within the group. Ranks that never reported are members too, so the
    reports' places give only a least size.
    """

    name: str
    reports: list[GroupProgress]
    size: int | None = None
    label: str = ""  # This is for a group that the log does not name.
    is_fragment: bool = False  # Only a guess holds it together, so it implies no other members.

    @property
    def known_ranks(self) -> dict[int, int]:
        """The global ranks of the members that have reported, by their place."""
        return _known_ranks(self.reports)

    @property
    def least_size(self) -> int:
        return max(report.place or 0 for report in self.reports) + 1

    def find_size(self, stated: int | None) -> None:
        """Take the size that the log states, or that the calls or a desync report imply."""
        implied = implied_size(_record(report, "") for report in self.reports)
        told = [report.witness.group_size for report in self.reports if report.witness]
        least = self.least_size
        for size in (stated, implied, *told):
            if size and size >= least:
                self.size = size
                return
        self.size = None

    def members(self) -> dict[int, int]:
        """Return the global ranks by their place, with those that even spacing implies.

        For example, if place 0 is rank 1 and place 2 is rank 5, then place 1 is taken to be rank 3.
        Rank 0 at place 0 implies nothing by itself, since that fits any spacing.
        """
        known = self.known_ranks
        places = range(self.size or self.least_size)
        if self.is_fragment:
            if known:
                return known
            places_seen = [report.place for report in self.reports if report.place is not None]
            return {place: place for place in places_seen}
        if all(place == rank for place, rank in known.items()) and known.keys() != {0}:
            return {place: place for place in places}
        if len(known) > 1:
            low, first = min(known.items())
            high, last = max(known.items())
            step = (last - first) // (high - low)
            start = first - low * step
            is_even = all(rank == start + place * step for place, rank in known.items())
            if is_even and start >= 0 and step > 0:
                return {place: start + place * step for place in places}
        return known

    def is_world(self, world_size: int, *, is_alone: bool) -> bool:
        """Return whether the group is taken to have every rank of the job.

        That needs each known member's place to be its rank. If neither the name nor the size
        settles it, the group must span more than half of the job, or be the only one and have no
        name.
        """
        if self.is_fragment or any(place != rank for place, rank in self.known_ranks.items()):
            return False
        if self.name == DEFAULT_GROUP:
            return True
        if self.size is not None:
            return self.size == world_size
        return 2 * self.least_size > world_size or (self.name == UNNAMED and is_alone)


def _known_ranks(reports: Sequence[GroupProgress]) -> dict[int, int]:
    ranks = {}
    for report in reports:
        if report.place is not None and report.rank is not None:
            ranks[report.place] = report.rank
    return ranks


def without_echoes(reports: Sequence[GroupProgress]) -> list[GroupProgress]:
    """Drop the quotations of timeouts that are there themselves, as those may lack a prefix."""
    originals: dict[tuple[object, ...], list[GroupProgress]] = defaultdict(list)
    for report in sorted(reports, key=lambda report: (report.echo, report.rank is None)):
        if not report.timed_out:
            continue
        same = originals[report.work[:-1]]
        if not same or not report.echo or (same[0].echo and report.rank is not None):
            same.append(report)
        elif len(same) == 1 and same[0].group is None:
            same[0].group, same[0].label = report.group, report.label

    kept: set[int] = set()
    for same in originals.values():
        kept.update(map(id, same))
    return [report for report in reports if not report.timed_out or id(report) in kept]


def find_groups(reports: Sequence[GroupProgress], evidence: Evidence) -> list[LoggedGroup]:
    """Sort the reports into groups, and add to the evidence whatever had to be guessed."""
    groups = []
    first_hand = [report for report in reports if not report.witness]
    for name, own in _by_name(first_hand).items():
        groups += _told_apart(name, own, evidence)

    # A desync report is about the group of the rank that printed it.
    homes = {}
    for group in groups:
        for report in group.reports:
            homes[id(report)] = group
    for report in reports:
        if not report.witness:
            continue
        if not groups:
            groups.append(LoggedGroup(UNNAMED, []))
        if id(report.witness) in homes:
            homes[id(report.witness)].reports.append(report)
        elif len(groups) == 1:
            groups[0].reports.append(report)

    subgroups = [group for group in groups if group.name not in (DEFAULT_GROUP, UNNAMED)]
    if not all(group.known_ranks for group in subgroups):
        evidence.remarks.append(Remark(Caveat.LOG_LACKS_GLOBAL_RANKS))
    return groups


def _by_name(reports: Sequence[GroupProgress]) -> dict[str, list[GroupProgress]]:
    """Return the reports by the name of their group.

    A timeout names its group only in its next line. If that is lost, the timeout belongs to the one
    group that is stuck at its number and has room for its rank.
    """
    by_name: dict[str, list[GroupProgress]] = defaultdict(list)
    stuck_at: dict[int | None, set[str]] = defaultdict(set)
    for report in reports:
        if report.group is not None:
            is_default = report.group == "0" or report.label == "default_pg"
            name = DEFAULT_GROUP if is_default else report.group
            by_name[name].append(report)
            stuck_at[report.stuck].add(name)

    hung: set[str] = set()
    for number, stuck_names in stuck_at.items():
        if number is not None:
            hung |= stuck_names

    # A group of consecutive ranks has one offset from its places to its ranks.
    offsets = {}
    for name, own in by_name.items():
        offsets[name] = {rank - place for place, rank in _known_ranks(own).items()}

    for report in reports:
        if report.group is not None:
            continue
        names = stuck_at.get(report.stuck) or hung or set(offsets)
        if report.rank is not None:
            offset = report.rank - (report.place or 0)
            names = {name for name in names if offset in offsets[name] or len(offsets[name]) != 1}
        if len(names) == 1:
            by_name[min(names)].append(report)
        else:
            by_name[UNNAMED].append(report)
    return by_name


def _told_apart(name: str, reports: list[GroupProgress], evidence: Evidence) -> list[LoggedGroup]:
    """Return the groups behind one name.

    Old versions of torch number the groups by process, or not at all, so one name may stand for
    several groups. That shows in one of three ways: a place has two ranks or a rank two places; a
    place has two calls at one number; or unnamed reports are stuck at numbers far apart.
    """
    pairs = {(r.place, r.rank) for r in reports if r.place is not None and r.rank is not None}
    places = {place for place, _ in pairs}
    ranks = {rank for _, rank in pairs}
    parts: dict[object, list[GroupProgress]] = defaultdict(list)
    is_fragment = False

    if min(len(places), len(ranks)) < len(pairs):  # A place or a rank occurs twice.
        step = _spacing(pairs)
        for report in reports:
            if report.rank is not None:
                parts[report.rank - (report.place or 0) * step].append(report)
        evidence.doubts.append(Remark(Caveat.GROUPS_GUESSED))
    elif not pairs and _has_rival_calls(reports):
        for report in reports:
            parts[report.stuck, report.op, report.sizes].append(report)
        if not evidence.anonymous:
            evidence.doubts.append(Remark(Caveat.GROUPS_MIXED))
    elif name == UNNAMED and len({report.stuck for report in reports}) > 1:
        evidence.doubts.append(Remark(Caveat.NUMBERS_OF_UNNAMED_GROUPS))
        parts.update(enumerate(_clustered_by_number(reports)))
        is_fragment = True

    if len(parts) < 2:
        return [LoggedGroup(name, reports)]
    stem = "" if name in (DEFAULT_GROUP, UNNAMED) else name
    groups = []
    for number, part in enumerate(parts.values(), 1):
        label = f"unnamed {number}"
        groups.append(LoggedGroup(f"{stem}?{number}", part, label=label, is_fragment=is_fragment))
    return groups


def _clustered_by_number(reports: Sequence[GroupProgress]) -> list[list[GroupProgress]]:
    """Split the reports wherever their stuck numbers are too far apart for one group."""
    clusters: list[list[GroupProgress]] = []
    for report in sorted(reports, key=lambda report: report.stuck or 0):
        if not clusters or (report.stuck or 0) - (clusters[-1][-1].stuck or 0) > _WIDEST_SPREAD:
            clusters.append([])
        clusters[-1].append(report)
    return clusters


def _has_rival_calls(reports: Sequence[GroupProgress]) -> bool:
    """Return whether one place has two calls at one number, which takes two groups."""
    calls = {(r.place, r.stuck, r.op, r.sizes) for r in reports if r.timed_out}
    return len({each[:2] for each in calls}) < len(calls)


def _spacing(pairs: set[tuple[int, int]]) -> int:
    """Return the distance between members that explains the pairs with the fewest groups."""
    lowest: dict[int, int] = {}
    for place, rank in sorted(pairs, reverse=True):
        lowest[place] = rank
    (low, first), *others = sorted(lowest.items())
    steps = {1}
    for place, rank in others[:8]:
        steps.add(max(1, (rank - first) // (place - low)))

    def group_count(step: int) -> int:
        # The members of one group agree on which rank is at place 0.
        return len({rank - place * step for place, rank in pairs})

    return min(sorted(steps), key=group_count)


def _record(report: GroupProgress, group: str) -> Collective:
    op = report.op
    numel_in, numel_out = report.sizes
    if op == UNKNOWN_OP and report.timed_out:  # It is COALESCED, and only its sizes tell more.
        if not numel_in or not numel_out:
            return Collective("recv", group, stack=report.stack, batched=True)
        if numel_in == numel_out:
            op = "all_reduce"
        elif numel_in < numel_out:
            op = "all_gather"
        else:
            op = "reduce_scatter"
    # Which of a scatter's two sizes is the root's depends on the version.
    sizes = (None, None) if op == "scatter" else report.sizes
    return call(op, group, sizes, None, report.stack)


def _label_of(group: LoggedGroup) -> str:
    for report in group.reports:
        if report.label:
            return report.label
    return group.label


def add_group(
    run: Run, group: LoggedGroup, members: Mapping[int, int], histories: dict[int, CallHistory]
) -> None:
    """Add the group to the run, and its members' calls to their histories.

    A rank may have several reports about one group. Only the most direct one gives its call, and
    even that is corrected if the group's timeouts show that it is about another op.
    """
    name = group.name
    run.groups[name] = Group(name, tuple(dict.fromkeys(members.values())), _label_of(group))
    if group.is_fragment:
        run.evidence.least_sizes[name] = len(members) + 1
    else:
        run.evidence.least_sizes[name] = group.least_size
    if group.size:
        run.evidence.sizes[name] = group.size

    by_rank: dict[int, list[GroupProgress]] = defaultdict(list)
    for report in group.reports:
        if report.place is not None and report.place in members:
            by_rank[members[report.place]].append(report)

    stuck = _StuckCalls(group)
    doubted = []
    for rank, reports in by_rank.items():
        report = min(reports, key=_indirectness)
        if stuck.is_about_a_later_op(report):
            report = replace(report, stuck=stuck.earliest, op=UNKNOWN_OP)
        elif stuck.is_about_a_transfer(report):
            doubted.append(rank)
            report = replace(report, stuck=None, issued=stuck.earliest - 1)

        history = histories.setdefault(rank, CallHistory(rank))
        if stuck.has_transfers and not report.timed_out:
            continue  # A status gives the number of the last op, and transfers count apart.
        if report.stuck is None:
            history.reach(name, report.issued or 0)
            continue
        if report.time and report.ran is not None:
            run.evidence.began[name, rank] = report.time - report.ran / 1000

        record = _record(report, name)
        waits = history.log.waits_in
        if record.op in TRANSFERS:
            history.wait_in([*waits, history.add_transfer(record)])
            continue
        history.wait_in([*waits, history.add(record, max(report.stuck, 1))])
        issued = max(each.issued or 0 for each in reports)
        history.reach(name, min(issued, stuck.latest))
    if doubted:
        run.evidence.doubts.append(Remark(Caveat.NUMBER_OF_A_TRANSFER, tuple(sorted(doubted))))


class _StuckCalls:
    """The calls that timed out in one group. They show which other reports are misleading."""

    def __init__(self, group: LoggedGroup) -> None:
        self._numbers = set()  # Of the collectives among them.
        self.has_transfers = False
        self._was_overtaken = False  # A rank has completed an op numbered after its stuck one.
        for report in group.reports:
            if not report.timed_out:
                continue
            if _record(report, group.name).op in TRANSFERS:
                self.has_transfers = True
            else:
                self._numbers.add(report.stuck or 0)
            self._was_overtaken |= (report.completed or 0) >= (report.stuck or 0)
        self.earliest = min(self._numbers, default=0)
        self.latest = max(self._numbers, default=0)

    def is_about_a_later_op(self, report: GroupProgress) -> bool:
        """A desync report names the last op that was enqueued, and not the one that is stuck."""
        return bool(report.witness and self._numbers) and (report.stuck or 0) > self.earliest

    def is_about_a_transfer(self, report: GroupProgress) -> bool:
        """No rank is through a collective after the one that its peers are all stuck in."""
        if not self._numbers or report.timed_out or report.witness:
            return False
        completed = report.completed or 0
        return completed > self.latest or (self._was_overtaken and completed == self.latest)


def _indirectness(report: GroupProgress) -> tuple[object, ...]:
    """Order a rank's reports: its timeouts, its statuses, then what others say of it.

    Within each, the first op that is stuck comes first.
    """
    is_vague = report.op == UNKNOWN_OP, None in report.sizes
    return not report.timed_out, bool(report.witness), report.stuck is None, report.stuck, is_vague
