"""Reports each subtest once, however many ranks ran it."""

from __future__ import annotations

from collections import Counter
from contextlib import nullcontext
from typing import Any

import pytest

from ..._launch.outcome import Outcome
from ..._model.text import ranks_text


def report_subtests(item: pytest.Item, outcome: Outcome) -> None:
    capture = item.config.pluginmanager.getplugin("capturemanager")
    for reports in _by_subtest(item, outcome):
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            item.ihook.pytest_runtest_logreport(report=_merged(reports))


def _by_subtest(item: pytest.Item, outcome: Outcome) -> list[dict[int, Any]]:
    """Return each subtest's reports, by rank. Those of one name are told apart by order."""
    seen: Counter[tuple[int, str]] = Counter()
    subtests: dict[tuple[str, int], dict[int, Any]] = {}
    for rank, data in outcome.noted("subtest"):
        report = item.ihook.pytest_report_from_serializable(config=item.config, data=dict(data))
        name = report.head_line
        seen[rank, name] += 1
        subtests.setdefault((name, seen[rank, name]), {})[rank] = report
    return list(subtests.values())


def _merged(reports: dict[int, Any]) -> Any:
    """Return the worst of the ranks' reports. A skip on only some ranks is a failure."""
    failed = [rank for rank, report in reports.items() if report.failed]
    skipped = [rank for rank, report in reports.items() if report.skipped]
    report = reports[(failed or skipped or list(reports))[0]]
    if failed:
        report.sections.insert(0, ("Failed on", ranks_text(failed)))
    elif skipped and len(skipped) < len(reports):
        report.outcome = "failed"
        report.longrepr = f"skipped only on {ranks_text(skipped)}"
        vars(report).pop("wasxfail", None)
    return report
