"""Follows the waits in a job's dumps across groups, to the ranks that wait for no one.

With several groups, one rank's stop spreads: its tensor-parallel peer waits for it, their expert
group for both, and the next pipeline stage for those. Each host also runs ahead and queues more
calls, so nearly every rank has unfinished ones. A *root* is a rank that others need, and that

    is idle:       it has nothing unfinished;
    is behind:     what it shows as unfinished, its peers have finished. They could not have without
                   it, so it is its GPU or its watchdog that stopped, and not its peers;
    has not begun: where torch times its calls, its GPU is in none of them;
    is silent:     it left no dump, and no other root explains the waits.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from ..._analysis.analysis import Analysis
from ..._analysis.ledger import Ledger
from ..._analysis.sites import call_sites, positions
from ..._model.findings import Caveat, Finding, Kind, Remark, Section, Site, State, Topic
from ..._model.records import TRANSFERS
from ..._model.run import Status

_MOST_SECTIONS = 3
_NEED_EVERYONE = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")


class _WaitedFor(NamedTuple):
    """Where ranks wait: in a group's collective of this number, or in a transfer with this peer."""

    group: str
    number: int | None = None
    peer: int | None = None


# For each place, the rank and index of each call that waits there.
_Waiters = dict[_WaitedFor, list[tuple[int, int]]]
_Backlogs = dict[str, dict[int, list[int]]]  # By group and rank, the unfinished collectives.
_Behind = dict[int, dict[str, int]]  # By rank and group, the first one that a peer has finished.


@dataclass(frozen=True, kw_only=True)
class RootOfWaits(Finding):
    victims: tuple[int, ...]
    on_gpu: tuple[int, ...]  # The culprits whose host had gone on.


def find(analysis: Analysis) -> Iterator[RootOfWaits]:
    run = analysis.run
    ledger = analysis.ledger
    evidence = run.evidence
    unfinished = evidence.unfinished
    if not unfinished or evidence.anonymous or not run.semantics.dumps_completion:
        return

    behind = _behind(ledger, _queues(ledger))
    stopped = behind.keys() | evidence.unstarted  # Their hosts went on, and their GPUs did not.
    victims = unfinished.keys() - stopped
    silent = {log.rank for log in run.ranks if log.status is Status.UNHEARD}
    idle = set(range(len(run.ranks))) - unfinished.keys() - silent

    places = _places(ledger, victims)
    needed = {place: _needed(ledger, place, idle, stopped | silent) for place in places}
    awaited = set(chain.from_iterable(needed.values()))
    roots = (awaited - silent) | behind.keys()
    if not roots:
        roots = awaited - evidence.elsewhere
    # One group's absent ranks are for the plainer rules, which also weigh who is the odd one out.
    is_tangled = len({place.group for place in places}) > 1 or not roots.isdisjoint(stopped)
    if not is_tangled or not 0 < len(roots) < len(victims):
        return

    doubts: tuple[Remark, ...] = ()
    remarks: tuple[Remark, ...] = ()
    if roots <= silent:
        doubts = (Remark(Caveat.SILENT_RANKS, tuple(sorted(roots))),)
    elif behind and not evidence.timeout:
        doubts = (Remark(Caveat.DUMP_MAY_BE_EARLY),)
    elif not evidence.timeout:
        remarks = (Remark(Caveat.DUMPS_MAY_BE_OF_A_RUNNING_JOB),)

    lacking = {place: ranks & roots for place, ranks in needed.items()}
    sections, shown = _sections(ledger, places, lacking, behind)
    if rest := sorted(roots - shown):
        sections.append(Section(tuple(_state(ledger, rank, None, behind) for rank in rest)))
    others = [(rank, unfinished[rank][0]) for rank in sorted(victims - shown)]
    sections.append(Section(call_sites(ledger, others), topic=Topic.HELD_UP))
    yield RootOfWaits(
        kind=Kind.STALL if roots <= stopped else Kind.MISSING_RANK,
        culprits=tuple(sorted(roots)),
        sections=tuple(sections),
        doubts=doubts,
        remarks=remarks,
        victims=tuple(sorted(victims)),
        on_gpu=tuple(sorted(roots & stopped)),
    )


def _sections(
    ledger: Ledger, places: _Waiters, roots_of: dict[_WaitedFor, set[int]], behind: _Behind
) -> tuple[list[Section], set[int]]:
    """Return sections for the calls that wait for the roots most directly, and their ranks."""
    unfinished = ledger.run.evidence.unfinished

    def directness(place: _WaitedFor) -> tuple[bool, int]:
        """Prefer a collective that is the first unfinished call of many ranks."""
        first_for = sum(unfinished[rank][0] == index for rank, index in places[place])
        return place.number is not None and first_for > 0, first_for

    sections: list[Section] = []
    shown: set[int] = set()
    for place in sorted(places, key=directness, reverse=True):
        roots = roots_of[place] - shown
        if not roots or len(sections) == _MOST_SECTIONS:
            continue
        sites = tuple(_state(ledger, rank, place.group, behind) for rank in sorted(roots))
        sites += call_sites(ledger, places[place])
        sections.append(Section(sites, place.group, place.number))
        shown.update(site.rank for site in sites)
    return sections, shown


def _queues(ledger: Ledger) -> _Backlogs:
    queues: _Backlogs = defaultdict(lambda: defaultdict(list))
    for rank, indices in ledger.run.evidence.unfinished.items():
        for index in indices:
            if (record := ledger.record(rank, index)).op not in TRANSFERS:
                queues[record.group][rank].append(index)
    return queues


def _behind(ledger: Ledger, queues: _Backlogs) -> _Behind:
    """Find the ranks that show a collective as unfinished which a peer has finished."""
    behind: _Behind = defaultdict(dict)
    for group, queued in queues.items():
        lanes = ledger.lanes[group]
        first = {rank: ledger.number(rank, indices[0]) for rank, indices in queued.items()}
        finished = max(first.get(rank, lane.last + 1) - 1 for rank, lane in lanes.items())

        # By rank: how many of its unfinished calls a peer could not have finished without it.
        passed = {}
        for rank, indices in queued.items():
            overtaken = indices[: max(0, finished - first[rank] + 1)]
            passed[rank] = sum(ledger.record(rank, i).op in _NEED_EVERYONE for i in overtaken)

        # A call whose sizes differ can end on a few ranks alone, and then those are the odd ones.
        ranks_passed = sum(count > 0 for count in passed.values())
        are_few = 2 * ranks_passed <= len(lanes)
        for rank, count in passed.items():
            if count > 1 or (count and are_few):
                behind[rank][group] = first[rank]
    return dict(behind)


def _places(ledger: Ledger, ranks: set[int]) -> _Waiters:
    """Return where ranks wait: in each group's first unfinished collective, and in transfers."""
    places: _Waiters = defaultdict(list)
    for rank in sorted(ranks):
        groups = set()
        for index in ledger.run.evidence.unfinished[rank]:
            record = ledger.record(rank, index)
            if record.op in TRANSFERS:
                places[_WaitedFor(record.group, peer=record.peer)].append((rank, index))
            elif record.group not in groups:
                groups.add(record.group)
                places[_WaitedFor(record.group, ledger.number(rank, index))].append((rank, index))
    return places


def _needed(ledger: Ledger, place: _WaitedFor, idle: set[int], stopped: set[int]) -> set[int]:
    """Return the ranks that a call lacks, of those that wait for no one."""
    group, number, peer = place
    if number is None:
        if peer is not None and (peer in idle or peer in stopped):
            return {peer}
        return set()

    needed = set()
    for rank in ledger.members(group):
        if rank in stopped or (rank in idle and ledger.issued(group, rank) < number):
            needed.add(rank)
    return needed


def _state(ledger: Ledger, rank: int, group: str | None, behind: _Behind) -> Site:
    """Return the site of a root, for a section about `group`."""
    if group is not None and group in behind.get(rank, ()):
        return Site(rank, State.BEHIND, number=behind[rank][group])
    if rank in behind:
        return Site(rank, State.BEHIND, number=min(behind[rank].values()))
    if rank in ledger.run.evidence.unstarted:
        return Site(rank, State.UNSTARTED)
    return positions(ledger, {}, [rank], group)[0]
