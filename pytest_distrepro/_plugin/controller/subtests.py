"""Reports each subtest once, however many ranks ran it."""

from __future__ import annotations

from collections import Counter
from contextlib import nullcontext
from typing import Any

import pytest

from ..._launch.outcome import Outcome
from ..._model.text import ranks_text


def report_subtests(item: pytest.Item, outcome: Outcome) -> None:
    hooks, config = item.ihook, item.config
    seen: Counter[tuple[int, str]] = Counter()
    alike: dict[tuple[str, int], dict[int, Any]] = {}
    for rank, data in outcome.noted("subtest"):
        report = hooks.pytest_report_from_serializable(config=config, data=dict(data))
        seen[rank, report.head_line] += 1
        alike.setdefault((report.head_line, seen[rank, report.head_line]), {})[rank] = report
    capture = config.pluginmanager.getplugin("capturemanager")
    for reports in alike.values():
        failed = [rank for rank, report in reports.items() if report.failed]
        skipped = [rank for rank, report in reports.items() if report.skipped]
        report = reports[(failed or skipped or list(reports))[0]]
        if failed:
            report.sections.insert(0, ("Failed on", ranks_text(failed)))
        elif skipped and len(skipped) < len(reports):
            report.outcome, report.longrepr = "failed", f"skipped only on {ranks_text(skipped)}"
            vars(report).pop("wasxfail", None)
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            hooks.pytest_runtest_logreport(report=report)
