"""Notices dumps that were not written at one moment, which a dump does not say."""

from __future__ import annotations

from collections.abc import Mapping

from ..._model.findings import Caveat, Remark
from ..._model.records import TRANSFERS
from ..._model.run import RankLog, Run, Status
from ..calls import CallHistory

_SURELY_AHEAD = 8  # Calls of unknown kind. So many do not all finish without a member.


def compare_moments(run: Run, histories: Mapping[int, CallHistory]) -> None:
    """Weigh a rank that is done with a collective of which another's dump knows nothing.

    Either the other dump is older and the job was running; or, on gloo, the call timed out or
    returned without its peer, for gloo retires those like any other. That would be its last.
    """
    older: set[int] = set()
    counts = {}  # By group and rank, how many collectives it had issued.
    for name, group in run.groups.items():
        known = [rank for rank in group.ranks if run.knows(rank, name)]
        counts[name] = {rank: histories[rank].last.get(name, 0) for rank in known}

    for name, reached in counts.items():
        least = min(reached.values(), default=0)
        most = max(reached.values(), default=0)
        if most == least:
            continue
        idle = not any(run.ranks[rank].threads for rank in reached)
        if not run.semantics.dumps_completion and idle and most == least + 1:
            for rank, count in reached.items():
                if count == most:
                    histories[rank].wait_in(_latest(run.ranks[rank], name, 1))
            run.evidence.doubts.append(Remark(Caveat.DUMPS_LACK_COMPLETION))
            return
        shared = max(_shared_until(run, rank, name, n, least) for rank, n in reached.items())
        older |= {rank for rank, count in reached.items() if count < shared}

    if older and _hung_without(run, older, counts):
        for rank in older:
            run.ranks[rank] = RankLog(rank, Status.UNHEARD)
            run.evidence.unfinished.pop(rank, None)
        run.evidence.whole -= older
        run.evidence.doubts.append(Remark(Caveat.DUMPS_OLDER, tuple(sorted(older))))
    elif older:
        for log in run.ranks:
            log.threads = ()
        run.evidence.unfinished.clear()
        run.evidence.remarks.append(Remark(Caveat.DUMPS_OF_DIFFERENT_MOMENTS))


def _shared_until(run: Run, rank: int, group: str, issued: int, least: int) -> int:
    """Return how many collectives every member must have issued, given where this rank is."""
    log = run.ranks[rank]
    waiting = min(log.waits_in, default=len(log.records))
    latest = _latest(log, group, issued - least)

    # These are the numbers of the calls that it is through, and that need every member.
    needing_everyone = []
    for back, index in enumerate(latest):
        if index < waiting and not run.semantics.can_finish_alone(log.records[index]):
            needing_everyone.append(issued - back)

    # gloo also retires a call that timed out, so there the latest one proves nothing.
    needed = 1 if run.semantics.dumps_completion else 2
    if len(needing_everyone) >= needed:
        return needing_everyone[needed - 1]
    return log.forgotten.get(group, 0) - _SURELY_AHEAD


def _latest(log: RankLog, group: str, count: int) -> list[int]:
    """Return the indices of a rank's last `count` collectives in a group, the last first."""
    indices: list[int] = []
    for index in reversed(range(len(log.records))):
        if len(indices) == count:
            break
        if log.records[index].group == group and log.records[index].op not in TRANSFERS:
            indices.append(index)
    return indices


def _hung_without(run: Run, older: set[int], counts: Mapping[str, Mapping[int, int]]) -> bool:
    """Return whether the dumps of the last moment are most, and show a hang by themselves.

    They do if one of those ranks is idle while others wait for it.
    """
    heard = sum(log.status is not Status.UNHEARD for log in run.ranks)
    if 2 * len(older) >= heard:
        return False
    for reached in counts.values():
        waiting_counts = []
        idle_counts = []
        for rank, count in reached.items():
            if rank in older:
                continue
            if run.ranks[rank].threads:
                waiting_counts.append(count)
            else:
                idle_counts.append(count)
        if idle_counts and min(idle_counts) < max(waiting_counts, default=0):
            return True
    return False
