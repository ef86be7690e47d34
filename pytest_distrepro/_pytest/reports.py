"""Gathers the tests' entries and writes `--dist-report`."""

from __future__ import annotations

import platform
from importlib.metadata import version
from typing import Any

import pytest

from .._launch.devices import torch_build
from .._report.json_report import report_text
from .options import SETTINGS


class ReportWriter:
    def __init__(self, config: pytest.Config) -> None:
        self._paths = config.stash[SETTINGS].reports
        self._tests: dict[str, dict[str, Any]] = {}

    # Last, as pytest's handling of failed subtests changes the outcome while it is being logged.
    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if entry := getattr(report, "dist_entry", None):
            outcome: str = report.outcome
            if hasattr(report, "wasxfail"):
                outcome = "xpassed" if report.passed else "xfailed"
            seconds = round(report.duration, 3)
            self._tests[report.nodeid] = {
                "nodeid": report.nodeid,
                "outcome": outcome,
                "seconds": seconds,
                **entry,
            }
        elif report.failed and report.nodeid in self._tests:
            self._tests[report.nodeid]["outcome"] = "failed"

    def pytest_sessionfinish(self) -> None:
        environment = {
            **torch_build(),
            "python": platform.python_version(),
            "platform": platform.platform(),
            "pytest": pytest.__version__,
            "pytest-distrepro": version("pytest-distrepro"),
        }
        for path in self._paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(report_text(environment, list(self._tests.values())), encoding="utf-8")

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for path in self._paths:
            terminalreporter.line(f"distrepro: wrote {path}")
