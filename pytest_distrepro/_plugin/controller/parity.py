"""Says at the end of a session how much of each test's training was compared with one rank's."""

from __future__ import annotations

from typing import Any

import pytest


class ParitySummary:
    def __init__(self) -> None:
        self._results: dict[str, dict[str, Any]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if result := getattr(report, "dist_entry", {}).get("parity"):
            self._results[report.nodeid] = result

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._results:
            terminalreporter.section("parity with one rank")
        passed_over = 0
        for nodeid, result in self._results.items():
            if result["passed_over"]:
                passed_over += 1
            else:
                terminalreporter.line(f"{nodeid}\n  {result['summary']}")
        if passed_over:
            tests = "1 test was" if passed_over == 1 else f"{passed_over} tests were"
            terminalreporter.line(f"{tests} passed over, with no training to compare.")
