"""`distrepro explain`: the findings in a job's logs, dumps, kept records or live stacks."""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._model.errors import InputError
from .._model.run import Run, Status
from .._model.verdicts import Verdict
from .._postmortem.diagnosis import diagnose
from .._postmortem.processes import read_processes
from .._postmortem.reading import read_runs
from .._postmortem.wording import verdicts
from .._report import chrome, html
from .._report.documents import save_new
from .._report.json_report import VERSION, verdict_data
from .._report.timeline import Timeline
from .._report.wording import evidence_notes
from .._watch.reading import is_watch_folder, read_watch_folder

_SHOWN = {"nccl": "NCCL", "network": "network", "plugin": "plugin"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class Explained(NamedTuple):
    name: str
    run: Run
    verdicts: list[Verdict]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="logs, dumps, artifacts, their folders or watch's; - or nothing reads standard input",
    )
    parser.add_argument(
        "--pid", type=int, help="read the ranks below this live process instead, with py-spy"
    )
    parser.add_argument(
        "--ranks", type=int, metavar="N", help="the job's size, where the input does not show it"
    )
    parser.add_argument("--report", type=Path, metavar="FILE", help="also write an HTML page")
    parser.add_argument(
        "--trace", type=Path, metavar="FILE", help="also write a Chrome trace, for Perfetto"
    )


def run(arguments: argparse.Namespace) -> int:
    if not arguments.paths and arguments.pid is None and sys.stdin.isatty():
        raise InputError("give a log, a folder of dumps or an artifact, or - to paste a log")
    if arguments.report and arguments.report.suffix.lower() != ".html":
        raise InputError(f"--report needs a file that ends in .html, not {arguments.report}")
    results = _explained(_runs(arguments))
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
    for result in results:
        if any(verdict.severity == "error" for verdict in result.verdicts):
            return 1
    return 0


def _runs(arguments: argparse.Namespace) -> list[tuple[str, Run]]:
    if arguments.pid is not None:
        if arguments.paths:
            raise InputError("give either --pid or files, not both")
        return [read_processes(arguments.pid, arguments.ranks)]
    paths = arguments.paths or ["-"]
    watched = [path for path in paths if is_watch_folder(Path(path))]
    runs: list[tuple[str, Run]] = []
    for path in watched:
        runs += read_watch_folder(Path(path))
    if others := [path for path in paths if path not in watched]:
        runs += read_runs(others, arguments.ranks)
    return runs


def _explained(runs: Sequence[tuple[str, Run]]) -> list[Explained]:
    """Diagnose each run, and put its findings into words.

    A finding with doubts tells the user what more to collect. That advice is the same for all runs
    from one kind of source, so only the last that needs it gives it.
    """
    diagnosed = [(name, run, diagnose(run)) for name, run in runs]
    last_in_doubt = {}
    for _, run, found in diagnosed:
        if found and found[0].doubts:
            last_in_doubt[run.evidence.source] = run

    results = []
    for name, run, found in diagnosed:
        gives_advice = run is last_in_doubt.get(run.evidence.source)
        results.append(Explained(name, run, verdicts(found, run, collect=gives_advice)))
    return results


def _entry(result: Explained) -> html.PageEntry:
    name, recorded, found = result
    notes: list[str] = []
    if not found:
        outcome = "no fault found"
        notes = evidence_notes(recorded)
    elif found[0].severity == "error":
        outcome = "failed"
    else:
        outcome = "warned"
    if recorded.evidence.anonymous:
        notes.append("The input names no rank, so the lanes' numbers are placeholders.")
    settings = recorded.evidence.environment
    return html.PageEntry(name, outcome, [(recorded, found)], notes, environment=settings)


def _process(result: Explained) -> chrome.TraceProcess:
    timeline = Timeline(result.run)
    return chrome.TraceProcess(result.name, timeline, result.verdicts, range(timeline.length))


def _data(results: Sequence[Explained]) -> dict[str, Any]:
    """Return what `--json` prints.

    The findings of all runs are in one list, and each has the index of its run. The environment at
    the top is that of the first run which has one.
    """
    runs = []
    findings = []
    environment: Mapping[str, Any] = {}
    for number, result in enumerate(results):
        runs.append(
            {
                "name": result.name,
                "ranks": result.run.size,
                "backend": result.run.backend,
                "environment": result.run.environment,
                "notes": evidence_notes(result.run),
            }
        )
        for verdict in result.verdicts:
            findings.append({**verdict_data(verdict), "run": number})
        if result.run.environment and not environment:
            environment = result.run.environment
    return {"version": VERSION, "findings": findings, "environment": environment, "runs": runs}


def _text(result: Explained) -> str:
    parts = [f"{verdict.label}: {verdict.message}" for verdict in result.verdicts]
    if not parts:
        logs = [log for log in result.run.ranks if log.status is not Status.UNHEARD]
        count = sum(len(log.records) for log in logs)
        verdict = f"No fault found in {count} calls of {len(logs)} rank{'s' * (len(logs) != 1)}."
        parts = ["\n".join([verdict, *evidence_notes(result.run)])]
    return "\n\n".join([f"== {_title(result)}", *parts])


def _title(result: Explained) -> str:
    """Return the run's name, with what is known of its NCCL and its network."""
    if result.run.evidence.source == "ranks" and not result.run.semantics.on_gpu:
        return result.name  # NCCL was installed, and played no part.
    settings = result.run.environment
    known = [f"{title} {settings[key]}" for key, title in _SHOWN.items() if settings.get(key)]
    if not known:
        return result.name
    return f"{result.name} ({', '.join(known)})"
