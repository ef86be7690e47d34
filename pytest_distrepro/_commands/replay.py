"""`distrepro replay`: a torch-only script that reissues a recorded schedule."""

from __future__ import annotations

import argparse
import json
import shlex
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._analysis.diagnosis import diagnose
from .._model.errors import InputError
from .._model.findings import STALLS, Finding, Kind
from .._model.records import TRANSFERS
from .._model.run import Run
from .._model.text import ranks_text, shortened
from .._readers import read_runs
from .._report.documents import save_new
from .._report.json_report import VERSION
from .._report.wording import verdicts
from .._reproduce.replay import one_line, replay_script
from .._reproduce.replay_schedule import Schedule, schedule_of, verdict

_NOT_KEPT = (
    "A replay cannot keep the values in the tensors, timing, computation, threads, CUDA streams,"
    " or the moment at which an asynchronous call was waited for. It uses NCCL if each rank has a"
    " GPU, and gloo otherwise."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="an artifact, dumps or logs, or a folder of them")
    add("--out", type=Path, metavar="FILE", help="where to write it (default: standard output)")
    add("--whole", action="store_true", help="keep every call that leads up to the failure")
    add("--run", type=int, metavar="N", help="which run, counted from 1, if there are several")
    add("--ranks", type=int, metavar="N", help="the job's size, where the input does not show it")


def run(arguments: argparse.Namespace) -> int:
    name, recorded = _chosen(read_runs(arguments.paths, arguments.ranks), arguments.run)
    if recorded.simulated:
        raise InputError(f"{name} was simulated, so it has no schedule but rank 0's")
    finding = next(iter(diagnose(recorded)), None)
    schedule = schedule_of(recorded, finding, whole=arguments.whole)
    kept = sum(map(len, schedule.actions))
    if not kept and schedule.expected is None:
        raise InputError(f"{name} has no call that can be reissued: see `distrepro explain`")
    total = sum(len(log.records) for log in recorded.ranks)
    remarks = [
        f"From {name}, with {schedule.recorded:,} of its {total:,} calls.",
        *_verdicts(finding, schedule),
        _NOT_KEPT,
        *_not_recorded(schedule),
    ]
    script = replay_script(schedule, remarks)
    if arguments.out:
        save_new(arguments.out, script.encode())
    if arguments.json:
        result = {
            "version": VERSION,
            "ranks": recorded.size,
            "calls": kept,
            "recorded": _finding_data(finding),
            "expected": _finding_data(schedule.expected),
            "notes": remarks,
            "script": script,
        }
        print(json.dumps(result, indent=1))
    elif arguments.out:
        command = shlex.join(
            ["distrepro", "run", "--ranks", str(recorded.size), str(arguments.out)]
        )
        paragraphs = [textwrap.fill(one_line(remark), 98) for remark in remarks]
        print(*paragraphs, f"Wrote {arguments.out}. Run it with:\n  {command}", sep="\n\n")
    else:
        sys.stdout.write(script)
    return 0


def _chosen(runs: list[tuple[str, Run]], number: int | None) -> tuple[str, Run]:
    if number is None and len(runs) > 1:
        names = [f"{place}: {one_line(name)}" for place, (name, _) in enumerate(runs, 1)]
        raise InputError(f"there are {len(runs)} runs; choose with --run ({shortened(names)})")
    if number is not None and not 1 <= number <= len(runs):
        raise InputError(f"--run must be from 1 to {len(runs)}, not {number}")
    return runs[(number or 1) - 1]


def _finding_data(finding: Finding | None) -> dict[str, Any] | None:
    return {"kind": finding.kind.value, "culprits": list(finding.culprits)} if finding else None


def _verdicts(finding: Finding | None, schedule: Schedule) -> Iterator[str]:
    expected = schedule.expected
    if finding is None:
        yield "No fault was found in the recording."
        return
    yield f"Recorded: {finding.kind}: {verdicts([finding], schedule.run)[0].headline}."
    if verdict(expected) == verdict(finding):
        return
    if expected and expected.kind.severity == "error":
        blame = ranks_text(expected.culprits) if expected.culprits else "no rank"
        yield (
            f"Expect the replay to fail as {expected.kind}, blaming {blame}: the recorded verdict"
            " rests on more than the calls."
        )
    elif schedule.borrowed or schedule.left_out:
        yield (
            "Expect the replay to pass, which says nothing of the cause: not every call of"
            f" {ranks_text(schedule.borrowed | schedule.left_out)} is known."
        )
    elif finding.kind is Kind.STALL:
        yield "Expect the replay to pass: it cannot keep what held a rank up."
    elif finding.kind in STALLS:
        yield (
            "Expect the replay to pass: its calls agree. If the network or a device is at fault,"
            " run it on the same nodes. Even there, bare calls may pass where the model hangs."
        )
    else:
        yield (
            "Expect the replay to pass: the fault lies in what it cannot keep, such as which FSDP2"
            " unit or parameters a message holds."
        )


def _not_recorded(schedule: Schedule) -> Iterator[str]:
    recorded = schedule.run
    if not recorded.is_partial:
        return
    guesses = ["reduce ops (sum here)", "roots (a group's first rank)"]
    if recorded.evidence.source == "log":
        guesses += ["dtypes (float32)", "the calls before the stuck ones (left out)"]
    guesses += ["split sizes (even)", "which calls were asynchronous (none)"]
    yield f"The {recorded.evidence.source} did not record: {', '.join(guesses)}."
    if recorded.evidence.source == "dump" and not recorded.semantics.dumps_transfers:
        yield "gloo's dumps leave out send and recv, and show a reduce-scatter as an all-reduce."
    cut = set(range(recorded.size)) - recorded.evidence.whole
    if recorded.evidence.source == "dump" and cut:
        yield f"Calls are left out where the dumps of {ranks_text(cut)} lack them."
    if any(r.op in TRANSFERS and r.peer is None for log in recorded.ranks for r in log.records):
        yield "Transfers whose peer was not recorded are left out."
    if schedule.left_out:
        yield f"The stuck call of {ranks_text(schedule.left_out)} is left out: too little is known."
    if schedule.borrowed:
        yield f"Nothing shows the call of {ranks_text(schedule.borrowed)}: it copies a peer's."
