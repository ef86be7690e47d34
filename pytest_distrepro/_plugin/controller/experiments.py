"""Shows the failure rates from `--dist-repeat` and `--dist-arm` at the end of a session."""

from __future__ import annotations

from typing import Any

import pytest


class ExperimentSummary:
    def __init__(self) -> None:
        self._results: dict[str, list[dict[str, Any]]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if repeats := getattr(report, "dist_entry", {}).get("repeats"):
            self._results[report.nodeid] = repeats

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._results:
            terminalreporter.section("repeated runs")
        for nodeid, repeats in self._results.items():
            terminalreporter.line(nodeid)
            for arm in repeats:
                terminalreporter.line(f"  {arm['summary']}", red=bool(arm["failures"]))
