"""The pytest session in a template: configured as the user's is, and collected on demand."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator
from pathlib import Path
from typing import ClassVar, NoReturn

import pytest

from ..._model.errors import InputError
from .. import compat
from ..options import TEMPLATE_PLUGIN
from .relay import Relay

# The controller selects, reports, retries and debugs. Options of absent plugins do no harm.
_OVERRIDES = {
    "capture": "no",
    "numprocesses": 0,
    "distload": False,
    "looponfail": False,
    "cov_source": [],
    "xmlpath": None,
    "htmlpath": None,
    "report_log": None,
    "alluredir": None,
    "log_file": os.devnull,
    "debug": None,
    "pastebin": None,
    "basetemp": None,
    "usepdb": False,
    "trace": False,
    "lf": False,
    "failedfirst": False,
    "newfirst": False,
    "stepwise": False,
    "cacheclear": False,
    "maxfail": 0,
    "keyword": "",
    "markexpr": "",
    "deselect": None,
}


class TemplateSession:
    """The plugin that turns a pytest session into a template's.

    The session starts as the user's did, with the same arguments, plugins and conftest files. It
    finds the test files without importing them, and then serves the launcher in place of running
    tests.
    """

    __name__ = TEMPLATE_PLUGIN
    current: ClassVar[TemplateSession]  # A template has one.

    def __init__(self, serve: Callable[[], NoReturn]) -> None:
        self.items: dict[tuple[Path, str], pytest.Item] = {}
        self.session: pytest.Session
        self.relay = Relay()
        self._serve = serve
        self._only_finding_files = True
        self._files: dict[Path, list[pytest.Collector]] = {}
        self._errors: list[str] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        vars(early_config.known_args_namespace).update(_OVERRIDES)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        vars(config.option).update(_OVERRIDES)
        config.args = [argument.partition("::")[0] for argument in config.args]
        if config.pluginmanager.has_plugin("rerunfailures"):  # It would start a server thread.
            config.pluginmanager.unregister(name="rerunfailures")
            config.addinivalue_line("markers", "flaky: rerun by the controller")
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        """Only note each file at first, since importing all could be slow or unsafe to fork."""
        if not (self._only_finding_files and isinstance(collector, pytest.File)):
            return None
        self._files.setdefault(collector.path, []).append(collector)
        return pytest.CollectReport(collector.nodeid, "passed", None, [])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._errors.append(report.longreprtext)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        self.session = session
        self._only_finding_files = False
        session.config.pluginmanager.register(self.relay)
        compat.redirect_terminal(session.config, Path(os.devnull).open("w"))  # noqa: SIM115
        self._serve()

    def collect(self, path: Path) -> None:
        """Import one test file, and remember its items."""
        session = self.session
        self._errors.clear()
        items: list[pytest.Item] = []
        for file in self._files.get(path, ()):
            items.extend(session.genitems(file))
        if self._errors:
            raise InputError(f"{path.name} could not be imported for the ranks:\n{self._errors[0]}")
        session.items = items[:]
        hooks = session.config.hook
        hooks.pytest_collection_modifyitems(session=session, config=session.config, items=items[:])
        self.items.update({(path, item.nodeid): item for item in items})

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool:
        """Start no timer in a rank, since the supervisor keeps the deadline."""
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        """Run the item once, whatever plugin would rerun it. Only the controller logs it."""
        compat.run_phases(item)
        return True
