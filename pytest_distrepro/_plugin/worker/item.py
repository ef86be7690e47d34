"""Runs one pytest item in a rank, and tells the controller what pytest made of it."""

from __future__ import annotations

import io
import os
import pickle
import warnings
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle
import pytest
from _pytest._io import TerminalWriter
from _pytest.python import pytest_pyfunc_call

from .. import parameters
from ..controller import given
from ..fixtures import RANK
from . import session as template_session

if TYPE_CHECKING:
    from ..._rank.main import Rank


@dataclass(frozen=True)
class ItemBody:
    path: Path
    nodeid: str
    fingerprints: dict[str, bytes]
    example: bytes | None

    def __call__(self, rank: Rank) -> None:
        if (item := self._find(rank)) is None:
            return
        config = item.config
        config.stash[RANK] = rank
        rank.recorder.sites.outermost = pytest_pyfunc_call.__code__
        _use_own_temporary_folder(config, rank)
        if terminal := config.pluginmanager.get_plugin("terminalreporter"):
            terminal._tw._file = Path(os.devnull).open("w")  # noqa: SIM115
        if self.example is not None:
            given.pin_example(item, pickle.loads(self.example), rank)
        config.pluginmanager.register(_Relay(rank, item))
        config.hook.pytest_runtest_protocol(item=item, nextitem=None)

    def _find(self, rank: Rank) -> pytest.Item | None:
        items = template_session.current().items
        # xdist's loadgroup mode adds "@group" to a worker's ids.
        item = items.get((self.path, self.nodeid)) or items.get(
            (self.path, self.nodeid.rpartition("@")[0])
        )
        if item is None:
            problem = f"the ranks did not collect {self.nodeid}: its parameters differ"
        else:
            ours = parameters.fingerprints(item)
            differing = [name for name in ours if ours[name] != self.fingerprints.get(name)]
            if not differing:
                return item
            problem = f"the parameter {differing[0]!r} differs"
        rank.note("misuse", f"{problem} between processes. {parameters.ADVICE}.")
        rank.fail(LookupError(problem), "start-up")
        return None


def _use_own_temporary_folder(config: pytest.Config, rank: Rank) -> None:
    folder = rank.world.shared_dir.with_name(f"rank{rank.world.rank}")
    folder.mkdir(parents=True, exist_ok=True)
    if factory := getattr(config, "_tmp_path_factory", None):
        factory._basetemp = folder


class _Relay:
    def __init__(self, rank: Rank, item: pytest.Item) -> None:
        self._rank, self._item = rank, item
        self._phase = ""
        self._failed_subtests = 0
        self._marks = len(item.own_markers)
        self._properties = len(item.user_properties)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Generator[None]:
        __tracebackhide__ = True
        self._phase = "body"  # Until it is over, any report is a subtest's.
        try:
            return (yield)
        finally:
            self._phase = ""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._phase != "body":
            self._pass_on_extras(report)
            self._judge(report, call)
        return report

    def _judge(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> None:
        """Marks are the controller's to apply, so this goes by what was raised."""
        written = io.StringIO()
        report.toterminal(TerminalWriter(written))
        text = written.getvalue().strip("\n")
        if call.excinfo:
            self._rank.fail(call.excinfo.value, call.when, text)
        elif call.when == "call" and (count := self._failed_subtests):
            error = pytest.fail.Exception(f"contains {count} failed subtest{'s' * (count > 1)}")
            self._rank.fail(error, call.when, "")
        elif report.failed and not text.startswith("[XPASS(strict)]"):
            self._rank.fail(AssertionError("a plugin failed the test"), call.when, text)

    def _pass_on_extras(self, report: pytest.TestReport) -> None:
        item = self._item
        for title, text in report.sections:
            if title == f"Captured log {report.when}":
                self._rank.note("log", text)
        for pair in item.user_properties[self._properties :]:
            self._note_pickled("property", pair)
        for mark in item.own_markers[self._marks :]:
            if mark.name == "xfail":
                self._note_pickled("xfail mark", mark)
        self._marks, self._properties = len(item.own_markers), len(item.user_properties)

    def _note_pickled(self, topic: str, content: Any) -> None:
        with suppress(Exception):
            self._rank.note(topic, cloudpickle.dumps(content))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        config = self._item.config
        self._failed_subtests += report.failed
        data = config.hook.pytest_report_to_serializable(config=config, report=report)
        self._rank.note("subtest", data)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":  # The controller has had those of collection for itself.
            warning = warning_message
            category = cloudpickle.dumps(warning.category)
            described = str(warning.message), category, warning.filename, warning.lineno
            self._rank.note("warning", (when, described))
