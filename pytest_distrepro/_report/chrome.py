"""Writes runs in Chrome's trace event format, which Perfetto opens."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import msgspec

from .._model.records import Collective
from .._model.verdicts import Verdict
from .phrases import group_text, record_text
from .timeline import Timeline, calls_at, line_text

VERSION = 1
OPENING = b'{"otherData":{"format":"pytest-distrepro trace"'
_CLOCK = "logical time: 1 ms is one step, and calls that pair up are aligned"
_STEP = 1000  # Microseconds.
_DURATION = 900


class TraceProcess(NamedTuple):
    """A run, or a span of its steps, is shown as a process, and each rank as a thread."""

    name: str
    timeline: Timeline
    verdicts: Sequence[Verdict]
    span: range


def chrome_trace(processes: Sequence[TraceProcess]) -> bytes:
    # Encode event by event, since a million dicts at once would far exceed the file's size.
    events = b",\n".join(
        msgspec.json.encode(event)
        for number, process in enumerate(processes, 1)
        for event in _events(number, process)
    )
    about = f',"version":{VERSION},"clock":"{_CLOCK}"}},"traceEvents":[\n'
    return b"".join([OPENING, about.encode(), events, b"\n]}\n"])


def _events(pid: int, process: TraceProcess) -> Iterator[dict[str, Any]]:
    """Yield the threads' names, a slice for each call, and a mark for each finding."""
    name, timeline, verdicts, span = process
    culprits = verdicts[0].culprits if verdicts else ()

    def metadata(tid: int, key: str, **args: object) -> dict[str, Any]:
        return {"ph": "M", "pid": pid, "tid": tid, "name": key, "args": args}

    @cache
    def details(record: Collective) -> dict[str, str]:
        return {
            "call": _encodable(record_text(record)),
            "group": _encodable(group_text(timeline.run, record.group)),
            "line": _encodable(line_text(record.stack)),
        }

    yield metadata(0, "process_name", name=_encodable(f"{name} (logical time)"))
    for log in timeline.run.ranks:
        tid = log.rank + 1  # Perfetto takes thread 0 for the idle thread.
        label = f"rank {log.rank}"
        if log.rank in culprits:
            label += " (culprit)"
        yield metadata(tid, "thread_name", name=label)
        yield metadata(tid, "thread_sort_index", sort_index=log.rank)
        for index in timeline.indices(log.rank, span):
            record = log.records[index]
            call = (log.rank, index)
            yield {
                "ph": "X",
                "pid": pid,
                "tid": tid,
                "ts": timeline.step(call) * _STEP,
                "dur": _DURATION,
                "name": record.op,
                "cat": record.phase,
                "args": {**details(record), "number": timeline.number(call)},
            }
    for verdict in verdicts:
        for call in calls_at(verdict.sites):
            if timeline.step(call) in span:
                yield {
                    "ph": "i",
                    "s": "t",
                    "pid": pid,
                    "tid": call[0] + 1,
                    "ts": timeline.step(call) * _STEP,
                    "name": verdict.kind.value,
                    "cat": "finding",
                    "args": {"verdict": _encodable(verdict.headline)},
                }


def _encodable(text: str) -> str:
    """Replace what UTF-8 cannot hold, such as the surrogates in an undecodable file name."""
    return text.encode(errors="replace").decode()
