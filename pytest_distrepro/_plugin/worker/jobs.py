"""What the controller sends to be run: first in a template, then in each of its ranks."""

from __future__ import annotations

import os
import pickle
import warnings
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import cloudpickle
import pytest

from .. import compat, parameters
from .example import pin_example
from .fixtures import RANK
from .session import TemplateSession

if TYPE_CHECKING:
    from ..._rank.main import Rank


@dataclass(frozen=True)
class PytestHost:
    """Starts the session, with the user's arguments and the plugins that they gave by name."""

    args: tuple[str, ...]
    plugins: tuple[str, ...]

    def __call__(self, serve: Callable[[], NoReturn]) -> None:
        TemplateSession.current = session = TemplateSession(serve)
        pytest.main(list(self.args), [*self.plugins, session])


@dataclass(frozen=True)
class Collect:
    """A preload that imports and collects one test module."""

    path: Path

    def __call__(self) -> None:
        TemplateSession.current.collect(self.path)


@dataclass(frozen=True)
class ItemBody:
    """Runs one item in a rank, and tells the controller what pytest made of it."""

    path: Path
    nodeid: str
    fingerprints: dict[str, bytes]
    example: bytes | None

    def __call__(self, rank: Rank) -> None:
        if (item := self._find(rank)) is None:
            return
        config = item.config
        config.stash[RANK] = rank
        rank.recorder.sites.outermost = compat.TEST_CALLER
        own_folder = rank.world.shared_dir.with_name(f"rank{rank.world.rank}")
        own_folder.mkdir(parents=True, exist_ok=True)
        compat.move_temporary_paths(config, own_folder)
        compat.redirect_terminal(config, Path(os.devnull).open("w"))  # noqa: SIM115
        if self.example is not None:
            pin_example(item, pickle.loads(self.example), rank)
        config.pluginmanager.register(_Relay(rank, item))
        config.hook.pytest_runtest_protocol(item=item, nextitem=None)

    def _find(self, rank: Rank) -> pytest.Item | None:
        items = TemplateSession.current.items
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


class _Relay:
    def __init__(self, rank: Rank, item: pytest.Item) -> None:
        self._rank, self._item = rank, item
        self._in_body = False  # While it is, any report is a subtest's.
        self._failed_subtests = 0
        self._marks = len(item.own_markers)
        self._properties = len(item.user_properties)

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
            self._judge(report, call)
        return report

    def _judge(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> None:
        """Marks are the controller's to apply, so this goes by what was raised."""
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
        if report.failed:
            self._failed_subtests += 1
        data = config.hook.pytest_report_to_serializable(config=config, report=report)
        self._rank.note("subtest", data)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":  # The controller has had those of collection for itself.
            warning = warning_message
            category = cloudpickle.dumps(warning.category)
            described = str(warning.message), category, warning.filename, warning.lineno
            self._rank.note("warning", (when, described))
