"""`distrepro explain`: the findings in a dead job's logs or dumps, or in kept artifacts."""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._analysis import postmortem
from .._model.errors import InputError
from .._model.findings import Finding
from .._model.run import Run, Status
from .._readers import read_runs
from .._report.json_report import VERSION, finding_data

_SHOWN = {"nccl": "NCCL", "network": "network", "plugin": "plugin"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class Explained(NamedTuple):
    name: str
    run: Run
    findings: list[Finding]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="logs, dumps, artifacts or folders of them; - or nothing reads standard input",
    )
    parser.add_argument(
        "--ranks", type=int, metavar="N", help="the job's size, where the input does not show it"
    )


def run(arguments: argparse.Namespace) -> int:
    if not arguments.paths and sys.stdin.isatty():
        raise InputError("give a log, a folder of dumps or an artifact, or - to paste a log")
    results = [
        Explained(name, each, postmortem.explain(each))
        for name, each in read_runs(arguments.paths or ["-"], arguments.ranks)
    ]
    if arguments.json:
        print(json.dumps(_data(results), indent=1))
    else:
        # Names and messages come from the input, and must not drive the terminal.
        print(_CONTROL.sub("?", "\n\n".join(map(_text, results))))
    return int(any(f.severity == "error" for result in results for f in result.findings))


def _notes(result: Explained) -> list[str]:
    return result.run.notes if isinstance(result.run, postmortem.Evidence) else []


def _data(results: Sequence[Explained]) -> dict[str, Any]:
    runs = [
        {
            "name": result.name,
            "ranks": result.run.size,
            "backend": result.run.backend,
            "environment": postmortem.environment(result.run),
            "notes": _notes(result),
        }
        for result in results
    ]
    return {
        "version": VERSION,
        "findings": [
            {**finding_data(finding), "run": number}
            for number, result in enumerate(results)
            for finding in result.findings
        ],
        "environment": next(filter(None, (each["environment"] for each in runs)), {}),
        "runs": runs,
    }


def _text(result: Explained) -> str:
    parts = [f"{finding.kind}: {finding.message}" for finding in result.findings]
    if not parts:
        logs = [log for log in result.run.ranks if log.status is not Status.UNHEARD]
        count = sum(len(log.records) for log in logs)
        verdict = f"No fault found in {count} calls of {len(logs)} rank{'s' * (len(logs) != 1)}."
        parts = ["\n".join([verdict, *_notes(result)])]
    settings = postmortem.environment(result.run)
    known = [f"{title} {settings[key]}" for key, title in _SHOWN.items() if settings.get(key)]
    title = f"{result.name} ({', '.join(known)})" if known else result.name
    return "\n\n".join([f"== {title}", *parts])
