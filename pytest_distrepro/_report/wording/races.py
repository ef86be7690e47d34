"""Words for a race between streams, and for the wait that it lacks."""

from __future__ import annotations

from ..._analysis.rules.stream_race import StreamRace
from ..._model.frames import own_frames
from ..._model.records import Access, AccessRunner, Memory, Race
from ..._model.run import Run
from ..._model.text import place_text, ranks_text
from .words import Words, words

_RUNNERS = {
    AccessRunner.HOST: "the host",
    AccessRunner.DEFAULT_STREAM: "the default stream",
    AccessRunner.SIDE_STREAM: "a side stream",
    AccessRunner.NCCL_STREAM: "NCCL's stream",
}
_MEMORY = {
    Memory.SAME_TENSOR: [],
    Memory.REUSED: [
        "The first tensor was freed and the second was given its memory, which is safe only on the"
        " stream that allocated it."
    ],
    Memory.FREED_EARLY: [
        "The first tensor was freed and the second was given its memory. The allocator did not know"
        " that another stream was using it."
    ],
}
_BY_ORDER = "Nothing orders the two, so on a GPU either may come first, whatever happened here."


@words.register
def _stream_race(finding: StreamRace, run: Run) -> Words:
    race = finding.race
    ranks = ranks_text({site.rank for site in finding.sites})
    earlier = _RUNNERS[race.first.runner]
    if race.first.runner is race.second.runner:
        earlier = "another"
    return Words(
        f"on {ranks}, {_op(race.second)} on {_RUNNERS[race.second.runner]} does not wait for"
        f" {_op(race.first)} on {earlier}",
        _missing_wait(race),
        [*_MEMORY[race.memory], _BY_ORDER],
    )


def access_text(access: Access) -> str:
    verb = "writes" if access.writes else "reads"
    return f"{_op(access)} {verb} it on {_RUNNERS[access.runner]}"


def _op(access: Access) -> str:
    return f"{access.op}()" if access.op else "a copy"


def _missing_wait(race: Race) -> str:
    """Return which wait to add, and between which lines."""
    first, second = race.first, race.second
    after = _line(first, "the first access")
    before = _line(second, "the second access")
    if second.runner is AccessRunner.HOST:
        return (
            f"The host does not wait for a non-blocking copy. Before {before}, call synchronize()"
            " on the copy's stream, or on an event recorded after it."
        )
    if race.memory is Memory.FREED_EARLY:
        return (
            f"Call record_stream() on the tensor that {after} uses, with that line's stream, or"
            " keep it alive until the stream that allocated it has waited for that one."
        )
    if first.runner is AccessRunner.NCCL_STREAM:
        advice = f"Call wait() on the handle from {after}, before {before}."
        if second.runner is AccessRunner.SIDE_STREAM:
            advice += " Call it under the side stream, since it holds up only the current one."
        return advice
    awaited = "side"
    if first.runner is AccessRunner.DEFAULT_STREAM:
        awaited = "torch.cuda.default_stream()"
    waiter = "torch.cuda.current_stream()"
    if second.runner is AccessRunner.SIDE_STREAM:
        waiter = "other_side" if first.runner is AccessRunner.SIDE_STREAM else "side"
    where = f"After {after} and before {before}"
    if after == before:
        where = "Between the two"
    return f"{where}, add `{waiter}.wait_stream({awaited})`, or an event."


def _line(access: Access, otherwise: str) -> str:
    if not access.stack:
        return otherwise
    return place_text(own_frames(access.stack)[-1])
