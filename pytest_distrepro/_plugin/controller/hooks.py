"""The hooks of the pytest that the user started. Heavy imports wait for the first `dist` test."""

from __future__ import annotations

from collections.abc import Generator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pytest

from ..marker import is_marked
from ..options import DEFAULT_RANKS, SETTINGS
from .timeouts import Timeouts

if TYPE_CHECKING:
    from ..._launch.cluster.nodes import Cluster
    from ..._launch.launcher import Launcher
    from .worlds import Worlds

CONTROLLER = pytest.StashKey["Controller"]()
_WORLDS = pytest.StashKey["Worlds"]()


def register(config: pytest.Config) -> None:
    config.stash[CONTROLLER] = controller = Controller(config)
    config.pluginmanager.register(controller, "distrepro-controller")
    config.pluginmanager.register(controller.timeouts, "distrepro-timeouts")
    if config.stash[SETTINGS].reports and not hasattr(config, "workerinput"):
        from .reports import ReportWriter

        config.pluginmanager.register(ReportWriter(config), "distrepro-reports")


class Controller:
    def __init__(self, config: pytest.Config) -> None:
        self.config, self.settings = config, config.stash[SETTINGS]
        self.timeouts = Timeouts()
        self._item: pytest.Item | None = None
        self._notices: list[str] = []
        self._sizes = self.settings.sizes or (DEFAULT_RANKS,)
        self._cluster: Cluster | None = None
        only_lists = config.option.help or config.option.markers or config.option.collectonly
        if self.settings.multinode and not only_lists:
            from .multinode import join

            self._cluster = join(config)
        if self.settings.backend == "nccl":
            from ..._launch.devices.choice import nccl_obstacle

            if obstacle := nccl_obstacle(max(self._sizes), self.settings.share_gpus):
                raise pytest.UsageError(f"--dist-backend=nccl cannot run here: {obstacle}")

    @cached_property
    def launcher(self) -> Launcher:
        from ..._launch.launcher import Launcher
        from ..worker.session import PytestHost

        config = self.config
        # xdist's workers have their temporary folders side by side.
        shared = (
            self.temporary_paths.getbasetemp().parent if hasattr(config, "workerinput") else None
        )
        host, folder = PytestHost.like(config), config.invocation_params.dir
        launcher = Launcher(host, folder, self._notices.append, shared, self._cluster)
        config.add_cleanup(launcher.close)
        return launcher

    @property
    def temporary_paths(self) -> pytest.TempPathFactory:
        return self.config._tmp_path_factory  # type: ignore[attr-defined,no-any-return]

    def current_worlds(self) -> Worlds:
        """The worlds of the test that is running."""
        from .worlds import Worlds

        assert self._item is not None
        if _WORLDS not in self._item.stash:
            self._item.stash[_WORLDS] = Worlds(self, self._item)
        return self._item.stash[_WORLDS]

    def pytest_report_header(self) -> str:
        from ..._launch.devices.choice import choose

        backend, share = self.settings.backend, self.settings.share_gpus
        choices = {size: choose(backend, size, share) for size in self._sizes}
        if len({choice.backend for choice in choices.values()}) == 1:
            choices = {max(self._sizes): choices[max(self._sizes)]}
        backends = ", ".join(f"{choice.backend} ({choice.why})" for choice in choices.values())
        ranks = ",".join(map(str, self._sizes))
        return f"distrepro: ranks {ranks}, backend {backends}, --dist-seed={self.settings.seed}"

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["dist_seed"] = self.settings.seed

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        """Let the templates import torch while this process imports the test module."""
        option = self.config.option
        if (
            type(collector) is pytest.Module
            and "launcher" not in vars(self)
            and not (option.collectonly or option.keyword or option.markexpr)
            and not hasattr(self.config, "workerinput")  # It may never be given a dist test.
            and b"@pytest.mark.dist" in collector.path.read_bytes()
        ):
            self.launcher.warm_up()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._item = item
        if is_marked(item):
            from .proxy import Proxy

            assert isinstance(item, pytest.Function)
            Proxy(item, self.current_worlds()).shadow()
        elif "dist_run" in getattr(item, "fixturenames", ()):
            from .given import allow_for_worlds

            allow_for_worlds(item)

    # Outermost, so as to see the outcome after xfail marks and subtests have had their say.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if worlds := item.stash.get(_WORLDS, None):
            from .summary import amend_report

            amend_report(report, call, worlds)
            if call.when == "teardown":
                del item.stash[_WORLDS]
        if self._notices and call.when == "teardown":
            report.dist_notices = self._notices[:]  # type: ignore[attr-defined]
            self._notices.clear()
        return report

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        reports = (report for some in terminalreporter.stats.values() for report in some)
        notices = (notice for report in reports for notice in getattr(report, "dist_notices", ()))
        for notice in dict.fromkeys(notices):
            terminalreporter.line(f"distrepro: {notice}", yellow=True)
