"""Puts a replay together: the script, and notes on what to expect of it."""

from __future__ import annotations

from typing import Any

from ..._model.errors import InputError
from ..._model.findings import STALLS
from ..._model.run import Run
from ..._postmortem.diagnosis import diagnose
from ..._postmortem.wording import verdicts
from ..._report.json_report import VERSION
from ..._report.prose import paragraphs_of
from .schedule import blame, schedule_of
from .script import one_line, replay_script


def replay(name: str, run: Run, *, whole: bool) -> dict[str, Any]:
    """Return the script and its notes, in the form that `distrepro replay --json` prints."""
    if run.simulated:
        raise InputError(f"{name} was simulated, so it has no schedule but rank 0's")
    finding = next(iter(diagnose(run)), None)
    schedule = schedule_of(run, finding, whole=whole)
    calls = sum(map(len, schedule.actions))
    if not calls and schedule.expected is None:
        raise InputError(f"{name} has no call that can be reissued: see `distrepro explain`")
    records = [record for log in run.ranks for record in log.records]
    notes = paragraphs_of(
        "replay_notes.txt.jinja",
        name=one_line(name),
        run=run,
        schedule=schedule,
        total=len(records),
        finding=finding,
        headline=finding and one_line(verdicts([finding], run)[0].headline),
        is_faithful=blame(finding) == blame(schedule.expected),
        is_stall=finding and finding.kind in STALLS,
        cut=set(range(run.size)) - run.evidence.whole,
        lacks_peers=any(map(run.lacks_peer, records)),
    )
    return {
        "version": VERSION,
        "ranks": run.size,
        "calls": calls,
        "recorded": blame(finding),
        "expected": blame(schedule.expected),
        "notes": notes,
        "script": replay_script(schedule, notes),
    }
