"""Ranks that run the same lines in different orders pair the wrong calls, though the sizes agree.

    #1                      #2
    all_reduce(loss)        all_reduce(accuracy)    <- rank 0
    all_reduce(accuracy)    all_reduce(loss)        <- rank 1

Different lines alone prove nothing, and nor does every such swap. Ranks that take turns at a role,
as in `if rank == owner: ... else: ...`, leave the same pattern. So a swap counts only if its lines
are not the two sides of a branch that each rank takes in turn.
"""

import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..._model.findings import Finding, Kind, Section
from ..._model.frames import own_frames
from ..._model.records import Collective, Frame, Stack
from ..analysis import Analysis
from ..blame import minority
from ..ledger import Ledger
from ..sites import call_sites

# Every member plays the same part in these. A barrier or a call with a root rightly has two lines.
_SYMMETRIC = frozenset({"all_reduce", "all_gather", "reduce_scatter", "all_to_all"})
_LONGEST_SWAP = 16  # In collectives, from the first crossed call to the last.
_CONDITIONAL = re.compile(r"\bif\b.*\belse\b")

# A file, a function and the code. It has no line number, since two branches may both have the code.
_CodeLine = tuple[str, str, str]


@dataclass(frozen=True, kw_only=True)
class CrossedLines(Finding):
    kind: Kind = Kind.COLLECTIVE_MISMATCH


class _Crossing(NamedTuple):
    """How the stacks of two paired calls differ. Each field has an entry for each rank."""

    statements: tuple[_CodeLine, _CodeLine]  # The innermost ones that differ.
    branches: tuple[int, int] | None  # The line numbers, if the stacks part within one function.


def find(analysis: Analysis) -> Iterator[CrossedLines]:
    for group, lanes in analysis.ledger.lanes.items():
        ranks = sorted(lanes)
        for other in ranks[1:]:
            if numbers := _first_swap(analysis.ledger, group, ranks[0], other):
                yield _finding(analysis.ledger, group, numbers)
                return


def _first_swap(ledger: Ledger, group: str, one: int, other: int) -> tuple[int, int] | None:
    """Return the numbers of the first and the last collective of the two ranks' first swap."""
    start = max(ledger.lanes[group][rank].first for rank in (one, other))
    own_calls = _calls(ledger, group, one, start)
    paired_calls = _calls(ledger, group, other, start)
    pairs = zip(own_calls, paired_calls, strict=False)
    known: dict[tuple[int, int], _Crossing | None] = {}  # A loop repeats the very same records.
    recent: deque[tuple[int, _Crossing]] = deque()
    for number, (own, paired) in enumerate(pairs, start):
        if own is paired:
            continue
        key = id(own), id(paired)
        if key not in known:
            known[key] = _crossing(own, paired)
        if (crossing := known[key]) is None:
            continue
        recent.append((number, crossing))
        while number - recent[0][0] >= _LONGEST_SWAP:
            recent.popleft()
        if (first := _start_of_swap(recent)) is not None:
            return first, number
    return None


def _calls(ledger: Ledger, group: str, rank: int, start: int) -> Iterator[Collective]:
    """Return a rank's collectives in a group, from number `start` on."""
    lane = ledger.lanes[group][rank]
    return map(ledger.run.ranks[rank].records.__getitem__, lane.indices[start - lane.first :])


def _crossing(one: Collective, other: Collective) -> _Crossing | None:
    """Return how two paired calls come from different statements, if that may be a fault."""
    for record in (one, other):
        if record.op not in _SYMMETRIC or record.unit is not None or record.issuer == "ddp":
            return None
    ours, theirs = own_frames(one.stack), own_frames(other.stack)
    statements = _innermost_difference(ours, theirs)
    depth = _shared_depth(ours, theirs)
    if statements is None or depth == min(len(ours), len(theirs)):
        return None
    own, paired = ours[depth], theirs[depth]
    if (own.file, own.function) == (paired.file, paired.function):
        return _Crossing(statements, (own.line, paired.line))
    if depth == 0 or _CONDITIONAL.search(ours[depth - 1].code):
        return None  # The ranks run different programs, or chose their roles on that line.
    return _Crossing(statements, None)


def _innermost_difference(ours: Stack, theirs: Stack) -> tuple[_CodeLine, _CodeLine] | None:
    for own, paired in zip(reversed(ours), reversed(theirs), strict=False):
        if _statement(own) != _statement(paired):
            return _statement(own), _statement(paired)
    return None


def _statement(frame: Frame) -> _CodeLine:
    code, _, _comment = frame.code.partition("  #")
    return frame.file, frame.function, code


def _shared_depth(ours: Stack, theirs: Stack) -> int:
    """Return how many of the outermost frames two stacks have in common."""
    for depth, (own, paired) in enumerate(zip(ours, theirs, strict=False)):
        if own != paired:
            return depth
    return min(len(ours), len(theirs))


def _start_of_swap(recent: Sequence[tuple[int, _Crossing]]) -> int | None:
    """Return the number of the call at which a swap began, if the latest crossing completes one.

    Going back from the latest, `surplus` counts how much more often one rank has run each statement
    than the other. Where all counts are zero, both have run the same statements in different
    orders. That is a swap, unless they only took turns at a role.
    """
    surplus: Counter[_CodeLine] = Counter()
    branches = []
    for number, crossing in reversed(recent):
        own, paired = crossing.statements
        surplus[own] += 1
        surplus[paired] -= 1
        if crossing.branches:
            branches.append(crossing.branches)
        if any(surplus.values()):
            continue
        if _take_turns(branches):
            return None
        return number
    return None


def _take_turns(branches: list[tuple[int, int]]) -> bool:
    """Return whether the ranks changed sides, as against each keeping to a block of its own."""
    if not branches:
        return False
    ours = [own for own, _ in branches]
    theirs = [paired for _, paired in branches]
    return min(theirs) <= max(ours) and min(ours) <= max(theirs)


def _finding(ledger: Ledger, group: str, numbers: tuple[int, int]) -> CrossedLines:
    sections = []
    for number in numbers:
        sites = call_sites(ledger, ledger.slot(group, number).items())
        sections.append(Section(sites, group, number))
    stacks = {site.rank: site.stack for site in sections[0].sites}
    return CrossedLines(culprits=minority(stacks), sections=tuple(sections))
