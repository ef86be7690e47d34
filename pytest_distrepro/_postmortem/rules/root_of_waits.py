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

from ..._analysis.analysis import Analysis
from ..._analysis.ledger import Ledger
from ..._analysis.sites import call_sites, positions
from ..._model.findings import Caveat, Finding, Kind, Remark, Section, Site, State, Topic
from ..._model.records import TRANSFERS
from ..._model.run import Status

_MOST_SECTIONS = 3
_NEED_EVERYONE = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")

Call = tuple[int, int]  # A rank, and an index into its records.
Place = tuple[str, int | None, int | None]  # A group, and a collective's number or a peer.
Queues = dict[str, dict[int, list[int]]]  # By group and rank, the unfinished collectives.


@dataclass(frozen=True, kw_only=True)
class RootOfWaits(Finding):
    victims: tuple[int, ...]
    on_gpu: tuple[int, ...]  # The culprits whose host had gone on.


def find(analysis: Analysis) -> Iterator[RootOfWaits]:
    run, ledger = analysis.run, analysis.ledger
    unfinished = run.evidence.unfinished
    if not unfinished or run.evidence.anonymous or not run.semantics.dumps_completion:
        return
    behind = _behind(ledger, _queues(ledger))
    stopped = behind.keys() | run.evidence.unstarted
    victims = unfinished.keys() - stopped
    places = _places(ledger, victims)
    silent = {log.rank for log in run.ranks if log.status is Status.UNHEARD}
    idle = set(range(len(run.ranks))) - unfinished.keys() - silent
    needed = {place: _needed(ledger, place, idle, stopped | silent) for place in places}
    awaited = set(chain.from_iterable(needed.values()))
    roots = (awaited - silent) | behind.keys() or awaited - run.evidence.elsewhere
    # One group's absentees are for the plainer rules, which also weigh who is the odd one out.
    tangled = len({group for group, _, _ in places}) > 1 or not roots.isdisjoint(stopped)
    if not tangled or not 0 < len(roots) < len(victims):
        return

    def nearness(place: Place) -> tuple[bool, int]:
        first = sum(unfinished[rank][0] == index for rank, index in places[place])
        return place[1] is not None and first > 0, first

    sections: list[Section] = []
    shown: set[int] = set()
    for place in sorted(places, key=nearness, reverse=True):
        if len(sections) < _MOST_SECTIONS and (lacking := (needed[place] & roots) - shown):
            group, number, _ = place
            states = (_state(ledger, rank, group, behind) for rank in sorted(lacking))
            sections.append(Section((*states, *call_sites(ledger, places[place])), group, number))
            shown |= {*lacking, *(rank for rank, _ in places[place])}
    if rest := roots - shown:
        sections.append(Section(tuple(_state(ledger, rank, None, behind) for rank in sorted(rest))))
    others = ((rank, unfinished[rank][0]) for rank in sorted(victims - shown))
    doubts = []
    if roots <= silent:
        doubts.append(Remark(Caveat.SILENT_RANKS, tuple(sorted(roots))))
    elif behind and not run.evidence.timeout:
        doubts.append(Remark(Caveat.DUMP_MAY_BE_EARLY))
    yield RootOfWaits(
        kind=Kind.STALL if roots <= stopped else Kind.MISSING_RANK,
        culprits=tuple(sorted(roots)),
        sections=(*sections, Section(call_sites(ledger, others), topic=Topic.HELD_UP)),
        doubts=tuple(doubts),
        remarks=()
        if run.evidence.timeout or doubts
        else (Remark(Caveat.DUMPS_MAY_BE_OF_A_RUNNING_JOB),),
        victims=tuple(sorted(victims)),
        on_gpu=tuple(sorted(roots & stopped)),
    )


def _queues(ledger: Ledger) -> Queues:
    queues: Queues = defaultdict(lambda: defaultdict(list))
    for rank, indices in ledger.run.evidence.unfinished.items():
        for index in indices:
            if (record := ledger.record(rank, index)).op not in TRANSFERS:
                queues[record.group][rank].append(index)
    return queues


def _behind(ledger: Ledger, queues: Queues) -> dict[int, dict[str, int]]:
    """By rank and group, the first collective that a peer has finished and the rank has not."""
    behind: dict[int, dict[str, int]] = defaultdict(dict)
    for group, queued in queues.items():
        first = {rank: ledger.number(rank, indices[0]) for rank, indices in queued.items()}
        lanes = ledger.lanes[group]
        finished = max(first.get(rank, lane.last + 1) - 1 for rank, lane in lanes.items())
        passed = {
            rank: sum(
                ledger.record(rank, index).op in _NEED_EVERYONE
                for index in indices[: max(0, finished - first[rank] + 1)]
            )
            for rank, indices in queued.items()
        }
        # A call whose sizes differ can end on a few ranks alone, and then those are the odd ones.
        few = 2 * sum(count > 0 for count in passed.values()) <= len(lanes)
        for rank in (rank for rank, count in passed.items() if count > 1 or (count and few)):
            behind[rank][group] = first[rank]
    return dict(behind)


def _places(ledger: Ledger, ranks: set[int]) -> dict[Place, list[Call]]:
    """Where these ranks wait: in each group's first unfinished collective, and in any transfer."""
    places: dict[Place, list[Call]] = defaultdict(list)
    for rank in sorted(ranks):
        groups = set()
        for index in ledger.run.evidence.unfinished[rank]:
            record = ledger.record(rank, index)
            if record.op in TRANSFERS:
                places[record.group, None, record.peer].append((rank, index))
            elif record.group not in groups:
                groups.add(record.group)
                places[record.group, ledger.number(rank, index), None].append((rank, index))
    return places


def _needed(ledger: Ledger, place: Place, idle: set[int], stopped: set[int]) -> set[int]:
    """The ranks that a call lacks, of those that wait for no one."""
    group, number, peer = place
    if number is None:
        return {peer} if peer is not None and (peer in idle or peer in stopped) else set()
    return {
        rank
        for rank in ledger.members(group)
        if rank in stopped or (rank in idle and ledger.issued(group, rank) < number)
    }


def _state(ledger: Ledger, rank: int, group: str | None, behind: dict[int, dict[str, int]]) -> Site:
    if group is not None and group in behind.get(rank, ()):
        return Site(rank, State.BEHIND, number=behind[rank][group])
    if rank in behind:
        return Site(rank, State.BEHIND, number=min(behind[rank].values()))
    if rank in ledger.run.evidence.unstarted:
        return Site(rank, State.UNSTARTED)
    return positions(ledger, {}, [rank], group)[0]
