"""`distrepro explain`: the findings in a dead job's logs or dumps, or in kept artifacts."""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from .._analysis import postmortem
from .._analysis.evidence import Evidence, environment
from .._model.errors import InputError
from .._model.findings import Finding
from .._model.run import Run, Status
from .._readers import read_runs
from .._report import chrome, html
from .._report.documents import save_new
from .._report.json_report import VERSION, finding_data
from .._report.timeline import Timeline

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
    parser.add_argument("--report", type=Path, metavar="FILE", help="also write an HTML page")
    parser.add_argument(
        "--trace", type=Path, metavar="FILE", help="also write a Chrome trace, for Perfetto"
    )


def run(arguments: argparse.Namespace) -> int:
    if not arguments.paths and sys.stdin.isatty():
        raise InputError("give a log, a folder of dumps or an artifact, or - to paste a log")
    if arguments.report and arguments.report.suffix.lower() != ".html":
        raise InputError(f"--report needs a file that ends in .html, not {arguments.report}")
    results = [
        Explained(name, each, postmortem.explain(each))
        for name, each in read_runs(arguments.paths or ["-"], arguments.ranks)
    ]
    _advise_once(results)
    # Files first: a reader such as `head` may close the output early.
    if arguments.report:
        page = html.report_page(list(map(_entry, results)), {}, "run")
        save_new(arguments.report, page.encode(), replaces=html.OPENING)
    if arguments.trace:
        trace = chrome.chrome_trace(list(map(_process, results)))
        save_new(arguments.trace, trace, replaces=chrome.OPENING)
    if arguments.json:
        print(json.dumps(_data(results), indent=1))
    else:
        # Names and messages come from the input, and must not drive the terminal.
        print(_CONTROL.sub("?", "\n\n".join(map(_text, results))))
    for path in filter(None, (arguments.report, arguments.trace)):
        print(f"distrepro: wrote {path}", file=sys.stderr)
    return int(any(f.severity == "error" for result in results for f in result.findings))


def _advise_once(results: Sequence[Explained]) -> None:
    """What to collect is the same for every run, so only the last that needs it says so."""
    for advice in postmortem.COLLECT.values():
        needy = [r.findings for r in results if r.findings and advice in r.findings[0].advice]
        for findings in needy[:-1]:
            findings[0] = replace(
                findings[0], advice=findings[0].advice.replace(advice, "").strip()
            )


def _notes(result: Explained) -> list[str]:
    return result.run.notes if isinstance(result.run, Evidence) else []


def _entry(result: Explained) -> html.Entry:
    name, recorded, findings = result
    severities = {finding.severity for finding in findings}
    outcome = "failed" if "error" in severities else "warned" if findings else "no fault found"
    notes, settings = [], {}
    if isinstance(recorded, Evidence):
        notes, settings = [] if findings else [*recorded.notes], recorded.environment
        if recorded.anonymous:
            notes.append("The input names no rank, so the lanes' numbers are placeholders.")
    return html.Entry(name, outcome, [(recorded, findings)], notes, environment=settings)


def _process(result: Explained) -> chrome.Process:
    timeline = Timeline(result.run)
    return chrome.Process(result.name, timeline, result.findings, range(timeline.length))


def _data(results: Sequence[Explained]) -> dict[str, Any]:
    runs = [
        {
            "name": result.name,
            "ranks": result.run.size,
            "backend": result.run.backend,
            "environment": environment(result.run),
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
    settings = environment(result.run)
    known = [f"{title} {settings[key]}" for key, title in _SHOWN.items() if settings.get(key)]
    title = f"{result.name} ({', '.join(known)})" if known else result.name
    return "\n\n".join([f"== {title}", *parts])
