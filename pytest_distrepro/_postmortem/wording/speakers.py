"""Words for the processes behind a dead job's events, which may or may not have a known rank."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ..._model.events import LogEvent
from ..._model.frames import own_frames
from ..._model.text import place_text, ranks_text, shortened, table
from ..._report.wording.log_events import event_text

_MOST_ROWS = 6


def who(events: Sequence[LogEvent], nameless: str = "a rank") -> str:
    """Return the events' ranks, or else whatever tells their processes apart."""
    if ranks := [event.rank for event in events if event.rank is not None]:
        return ranks_text(ranks)
    if events and all(event.is_launcher for event in events):
        return "the launcher"
    processes = dict.fromkeys(event.process for event in events if event.process)
    return shortened(list(processes)) or nameless


def nameless_rows(events: Sequence[LogEvent]) -> list[str]:
    """Return a table of the events that have a stack but no rank.

    A finding's sites are by rank, so these events would otherwise not be shown. Alike events share
    a row, and the rarest row comes first. The list holds one text, or none.
    """
    alike: dict[tuple[str, ...], list[LogEvent]] = defaultdict(list)
    for event in events:
        if event.rank is None and event.stack and not event.is_launcher:
            frame = own_frames(event.stack)[-1]
            alike[event_text(event), place_text(frame), frame.code].append(event)
    if not alike:
        return []

    rows = []
    for cells, some in sorted(alike.items(), key=lambda row: len(row[1]))[:_MOST_ROWS]:
        count = sum(event.copies for event in some)
        nameless = "a process" if count == 1 else f"{count} processes"
        rows.append((who(some, nameless), *cells))
    return ["\n".join(f"  {line}" for line in table(rows))]
