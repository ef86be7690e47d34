"""Tells the controller what pytest makes of an item in a rank."""

from __future__ import annotations

import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import cloudpickle
import pytest

from .. import compat

if TYPE_CHECKING:
    from ..._rank.main import Rank


class Relay:
    """The plugin that sends an item's exceptions, warnings, logs and subtests to the controller.

    Registering a plugin takes a millisecond, so the template does that once for all ranks.
    """

    def __init__(self) -> None:
        self._rank: Rank
        self._item: pytest.Item
        self._running = False
        self._in_body = False  # While the body runs, any report is a subtest's.
        self._failed_subtests = self._properties = 0

    @contextmanager
    def passing_on(self, item: pytest.Item, rank: Rank) -> Iterator[None]:
        """Report on this item, through this rank, within the block."""
        self._rank, self._item = rank, item
        self._running = True
        self._failed_subtests = 0
        self._properties = len(item.user_properties)
        vars(item)["add_marker"] = self._add_marker
        try:
            yield
        finally:
            self._running = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Generator[None]:
        __tracebackhide__ = True
        self._in_body = True
        try:
            return (yield)
        finally:
            self._in_body = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not self._in_body:
            self._pass_on_extras(report)
            self._report_failure(report, call)
        return report

    def _report_failure(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> None:
        """Fail the rank if a phase has failed.

        This goes by what was raised and not by the report's outcome, since the controller applies
        the marks.
        """
        text = compat.report_text(report)
        if call.excinfo:
            self._rank.fail(call.excinfo.value, call.when, text)
        elif call.when == "call" and (count := self._failed_subtests):
            subtests = "subtest" if count == 1 else "subtests"
            error = pytest.fail.Exception(f"contains {count} failed {subtests}")
            self._rank.fail(error, call.when, "")
        elif report.failed and not text.startswith("[XPASS(strict)]"):
            self._rank.fail(AssertionError("a plugin failed the test"), call.when, text)

    def _pass_on_extras(self, report: pytest.TestReport) -> None:
        """Send the captured log of a phase, and any new properties from `record_property`."""
        item = self._item
        for title, text in report.sections:
            if title == f"Captured log {report.when}":
                self._rank.note("log", text)
        for pair in item.user_properties[self._properties :]:
            self._note_pickled("property", pair)
        self._properties = len(item.user_properties)

    def _add_marker(self, marker: Any, append: bool = True) -> None:
        """Add a mark, and send an xfail at once, since the rank may hang before its next report."""
        pytest.Item.add_marker(self._item, marker, append)
        mark = self._item.own_markers[-1 if append else 0]
        if mark.name == "xfail":
            self._note_pickled("xfail mark", mark)

    def _note_pickled(self, topic: str, content: Any) -> None:
        with suppress(Exception):
            self._rank.note(topic, cloudpickle.dumps(content))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Send a subtest's report. No other report is logged in a rank."""
        config = self._item.config
        if report.failed:
            self._failed_subtests += 1
        data = config.hook.pytest_report_to_serializable(config=config, report=report)
        self._rank.note("subtest", data)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if self._running and when == "runtest":  # The controller has had those of collection.
            warning = warning_message
            category = cloudpickle.dumps(warning.category)
            described = str(warning.message), category, warning.filename, warning.lineno
            self._rank.note("warning", (when, described))
