"""Gathers the tests' entries and writes `--dist-report`."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import pytest

from ..._launch.devices.choice import torch_build
from ..._report.html import Diagnosed, PageEntry, report_page
from ..._report.json_report import report_text
from ..._report.wording import explain
from ..._storage import run_file
from ..options import SETTINGS


class ReportWriter:
    """The plugin that collects the entries on pytest's reports, and writes the files at the end.

    It goes by reports alone, so that it also works in xdist's controller, where no test runs.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._paths = config.stash[SETTINGS].reports
        self._tests: dict[str, dict[str, Any]] = {}
        self._runs: dict[str, list[str]] = {}  # Encoded, and only there if a page is wanted.
        self._failures: dict[str, str] = {}
        self._notices: list[str] = []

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
            self._runs[report.nodeid] = getattr(report, "dist_runs", [])
        elif report.failed and report.nodeid in self._tests:
            self._tests[report.nodeid]["outcome"] = "failed"
        if report.failed and report.nodeid in self._tests:
            self._failures.setdefault(report.nodeid, report.longreprtext)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        environment = {
            **torch_build(),
            "python": platform.python_version(),
            "platform": platform.platform(),
            "pytest": pytest.__version__,
            "pytest-distrepro": version("pytest-distrepro"),
        }
        tests = list(self._tests.values())
        for path in self._paths:
            if path.suffix.lower() == ".html":
                text = report_page(list(map(self._page_entry, tests)), environment, "test")
            else:
                text = report_text(environment, tests)
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8", errors="replace")
            except OSError as error:
                self._notices.append(f"could not write {path}: {error.strerror}")
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR
            else:
                self._notices.append(f"wrote {path}")

    def _page_entry(self, test: dict[str, Any]) -> PageEntry:
        name, outcome = test["nodeid"], test["outcome"]
        failure = ""
        if outcome == "failed":
            failure = self._failures.get(name, "")
        elif outcome == "passed" and test["findings"]:
            outcome = "warned"
        repeats = [arm["summary"] for arm in test.get("repeats", ())]
        return PageEntry(name, outcome, _diagnosed(self._runs[name]), repeats, failure)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for line in self._notices:
            terminalreporter.line(f"distrepro: {line}")


def _diagnosed(encoded: list[str]) -> Iterator[Diagnosed]:
    for text in encoded:
        _, run = run_file.decode(text.encode())
        yield run, explain(run)
