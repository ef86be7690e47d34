"""Reads from a dump's `pg_status` how far a rank had come in groups that have no entry in it.

A dump of only the unfinished calls is empty on an idle rank, so that is all there is of the very
rank that the others wait for. Its keys are the rank's own numbers for its groups, which only an
entry ties to a name.
"""

from __future__ import annotations

from collections.abc import Mapping

from ..._model.records import DEFAULT_GROUP
from ..._model.run import Run
from ..calls import CallHistory
from .file import Dump


def add_summaries(
    run: Run, dumps: Mapping[int, Dump], histories: Mapping[int, CallHistory]
) -> None:
    """Advance each rank's history in the groups that only its dump's summary speaks of."""
    # The last call of such a group may have been a transfer, and those are counted apart.
    mixed: set[str] = set()
    for dump in dumps.values():
        mixed.update(dump.mixed)

    usual: dict[str, set[int]] = {}  # The numbers that any rank has for each group.
    for dump in dumps.values():
        for group, number in dump.ids.items():
            usual.setdefault(group, set()).add(number)
    for rank, dump in dumps.items():
        if dump.whole:
            continue
        for group, number in _ids(dump, usual).items():
            known = group in histories[rank].last or group in mixed
            if not known and group in run.groups and number in dump.summary:
                histories[rank].reach(group, dump.summary[number])


def _ids(dump: Dump, usual: Mapping[str, set[int]]) -> dict[str, int]:
    """Return the rank's own number for each group, by the group's name.

    A rank numbers its groups in the order of their making, and torch names them in that order too.
    """
    names = ["0" if name == DEFAULT_GROUP else name for name in dump.members]
    ids: dict[str, int] = {}
    if len(names) == len(dump.summary) and all(name.isdecimal() for name in names):
        in_order = zip(sorted(names, key=int), sorted(dump.summary), strict=True)
        for name, number in in_order:
            ids[DEFAULT_GROUP if name == "0" else name] = number
        if dump.ids.items() <= ids.items():
            return ids
    # Otherwise it is like the other members, if those agree: all ranks run one program.
    ids = {}
    for name in dump.members:
        numbers = usual.get(name, set())
        if len(numbers) != 1:
            continue
        (number,) = numbers
        if number not in dump.ids.values():
            ids[name] = number
    ids[DEFAULT_GROUP] = 0
    return ids
