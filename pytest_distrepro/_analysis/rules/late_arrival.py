"""By a log's timestamps, some ranks came to a collective when the others had given up."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.findings import Caveat, Finding, Kind, Remark, Section
from ..._model.run import longest_lag
from ..blame import minority
from ..case import Case
from ..sites import positions
from ..standstill import Unfinished

# Hosts' clocks differ, so a lag must last minutes. And it must use up most of the timeout: a rank
# that came any sooner found the others still waiting.
_LEAST_LAG, _LEAST_SHARE = 120, 0.8


@dataclass(frozen=True, kw_only=True)
class LateArrival(Finding):
    kind: Kind = Kind.STALL
    late: frozenset[int]
    early: frozenset[int]
    lag: float  # Seconds.


def find(case: Case) -> Iterator[LateArrival]:
    run, times = case.run, case.run.evidence.began
    match case.standstill:
        case Unfinished(_, inside, str(group), number) as stuck if run.timeout:
            began = {rank: times[group, rank] for rank in inside if (group, rank) in times}
        case _:
            return
    first = min(began.values(), default=0)
    least, most = max(_LEAST_LAG, _LEAST_SHARE * run.timeout), longest_lag(run.timeout)
    late = frozenset(rank for rank in began if least <= began[rank] - first <= most)
    if late and stuck.is_known_collective(case.ledger):
        sites = positions(case.ledger, case.waits, case.waits, group)
        yield LateArrival(
            culprits=minority({rank: rank in late for rank in began}) or tuple(sorted(late)),
            sections=(Section(sites, group, number),),
            doubts=(Remark(Caveat.CLOCKS_MAY_DIFFER),),
            late=late,
            early=frozenset(began) - late,
            lag=min(began[rank] for rank in late) - first,
        )
