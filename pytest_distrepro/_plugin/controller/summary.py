"""Puts a test's verdict on its pytest report, which is all that reaches xdist's controller."""

from __future__ import annotations

import traceback
import warnings
from pathlib import Path
from typing import Any

import pytest

from ..._model.frames import is_machinery
from ..._model.records import Frame
from ..._model.text import place_text
from ..._report.artifacts import NotKeptError, keep_artifacts
from ..._report.json_report import cards_data, parity_data, verdict_data
from ..._report.wording.caveats import REUSED
from ..._storage import run_file
from ..compat import plain_failure
from ..marker import Misuse, is_marked
from . import xfails
from .proxy import record_warning
from .worlds import Attempt, Worlds, attempts_behind

_WARNED = pytest.StashKey[set[str]]()


def amend_report(report: pytest.TestReport, call: pytest.CallInfo[None], worlds: Worlds) -> None:
    """Replace a report's traceback with our verdict, and add the files and data that go with it."""
    error = call.excinfo.value if call.excinfo else None
    failures = attempts_behind(error) if error else []
    if hasattr(report, "wasxfail"):
        _refuse_what_xfail_hides(report, failures, worlds.item)
    if isinstance(error, Misuse):
        report.outcome = "failed"
        report.longrepr = plain_failure(error.msg or "", *_test_line(report))
        vars(report).pop("wasxfail", None)
    elif failures and report.failed:
        _show_failures(report, failures, worlds)
    if call.when == "teardown" or (call.when == "setup" and report.passed):
        return
    attempts = [attempt for _, attempt in failures]
    if not attempts and worlds.latest:
        attempts = [worlds.latest]
        if report.failed and worlds.latest.outcome.run.reused:
            report.sections.append(("Ranks", REUSED))
    if report.failed and (root := worlds.settings.artifacts):
        _keep_artifacts(report, attempts, worlds.item, root)
    if report.failed and failures and worlds.settings.emit:
        from .emit import emit_reproducers

        report.sections.append(("Reproducers", emit_reproducers(worlds, failures)))
    vars(report)["dist_entry"] = entry = _entry(attempts)
    if repeats := worlds.experiment.results():
        entry["repeats"] = repeats
    if worlds.explorations:
        entry["explorations"] = worlds.explorations
    if attempts and attempts[0].outcome.run.parity:
        entry["parity"] = parity_data(attempts[0].outcome.run)
    if any(path.suffix.lower() == ".html" for path in worlds.settings.reports):
        runs = (run_file.encode(worlds.item.nodeid, each.outcome.run) for each in attempts)
        vars(report)["dist_runs"] = [run.decode() for run in runs]


def _keep_artifacts(
    report: pytest.TestReport, attempts: list[Attempt], item: pytest.Item, root: Path
) -> None:
    for number, attempt in enumerate(attempts, 1):
        name = item.nodeid
        if number > 1:
            name += f" ({number})"
        try:
            kept = keep_artifacts(root, name, attempt.outcome.run, attempt.outcome.verdicts)
        except NotKeptError as problem:
            _warn_once(item, str(problem))
        else:
            report.sections.append(("Artifacts", str(kept)))


def _refuse_what_xfail_hides(
    report: pytest.TestReport, failures: list[tuple[BaseException, Attempt]], item: pytest.Item
) -> None:
    """Fail an xfailed report if a rank also failed in a way that the mark does not expect."""
    for _, attempt in failures:
        if error := xfails.unexpected(item, attempt.outcome):
            report.outcome = "failed"
            del report.wasxfail
            why = f"The mark expects the first failure, and not the {type(error).__name__}."
            report.sections.insert(0, ("xfail", why))
            return


def _warn_once(item: pytest.Item, message: str) -> None:
    """Warn once in a session, past the user's filters: an exception here would end the session."""
    warned = item.config.stash.setdefault(_WARNED, set())
    if message not in warned:
        warned.add(message)
        category = pytest.PytestWarning
        warning = warnings.WarningMessage(category(message), category, str(item.path), 0)
        record_warning(item, warning, "runtest")


def _test_line(report: pytest.TestReport) -> tuple[str, int]:
    return report.location[0], (report.location[1] or 0) + 1


def _show_failures(
    report: pytest.TestReport, failures: list[tuple[BaseException, Attempt]], worlds: Worlds
) -> None:
    """Make the worlds' reports the text of the failure, and the user's line its place."""
    texts = [_failure_text(*failure) for failure in failures]
    if len(texts) > 1:
        texts[0] += f"\n\nThat is the first of {len(texts)} distinct failures."
    first = failures[0][1].outcome
    file, line = (first.errors[0].line or _test_line(report))[:2]
    report.longrepr = plain_failure(f"\n\n{'- ' * 40}\n\n".join(texts), file, line)
    own = first.rank_failure
    if own and own[1].when == "setup" and is_marked(worlds.item):
        report.when = "setup"  # A fixture's error, as pytest counts it.


def _failure_text(error: BaseException, attempt: Attempt) -> str:
    """Return our report, followed by what Hypothesis has noted on the exception."""
    report = attempt.outcome.report
    notes = getattr(error, "__notes__", [])
    if f"\n{report}" in notes:  # The notes up to ours are the rank's, which the report shows.
        notes = notes[notes.index(f"\n{report}") + 1 :]
    later = []
    for rank, (failure, _) in attempt.outcome.noted("later failure")[:1]:
        later.append(f"Then, in {failure.when} on rank {rank}:\n{failure.traceback}")
    if attempt.call:
        frames = traceback.extract_tb(error.__traceback__)[:-1]
        own = [frame for frame in frames if not is_machinery(frame.filename)]
        if own:
            later.append(
                f"From dist_run at {place_text(Frame(own[-1].filename, own[-1].lineno or 0))}"
            )
    return "\n\n".join(filter(None, [report, *later, "\n".join(notes)]))


def _entry(attempts: list[Attempt]) -> dict[str, Any]:
    """Return a test's entry in the JSON report, as plain data that xdist can send."""
    if not attempts:
        return {
            "ranks": None,
            "backend": None,
            "virtual": False,
            "weightless": False,
            "findings": [],
        }
    run = attempts[0].outcome.run
    injected: set[str] = set()
    for log in run.ranks:
        injected.update(log.injected)
    findings: list[object] = []
    for attempt in attempts:
        findings.extend(map(verdict_data, attempt.outcome.verdicts))
    return {
        "ranks": run.size,
        "backend": run.backend,
        "simulated": run.simulated,
        **cards_data(run),
        "reused": run.reused,
        "seed": run.seed,
        "injected": sorted(injected),
        "environments": [
            {"rank": log.rank, "host": log.host, **log.environment} for log in run.ranks
        ],
        "findings": findings,
    }
