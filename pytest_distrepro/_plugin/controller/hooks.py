"""The hooks of the pytest that the user started. Heavy imports wait for the first `dist` test."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pytest

from ..._launch.devices import choice as devices
from ..._model.errors import InputError
from ..._model.spec import AUTO, WorldSpec
from .. import compat
from ..marker import is_marked
from ..options import DEFAULT_RANKS, SETTINGS
from . import demand
from .experiments import ExperimentSummary
from .parity import ParitySummary
from .timeouts import Timeouts

if TYPE_CHECKING:
    from ..._launch.cluster.nodes import Cluster
    from ..._launch.launcher import Launcher
    from ..worker.jobs import PytestHost
    from .worlds import Worlds

CONTROLLER = pytest.StashKey["Controller"]()
_WORLDS = pytest.StashKey["Worlds"]()


def register(config: pytest.Config) -> None:
    """Register the controller, and the other plugins that the options call for."""
    settings, plugins = config.stash[SETTINGS], config.pluginmanager
    config.stash[CONTROLLER] = controller = Controller(config)
    plugins.register(controller, "distrepro-controller")
    plugins.register(controller.timeouts, "distrepro-timeouts")
    plugins.register(ParitySummary(), "distrepro-parity")
    if settings.reports and not hasattr(config, "workerinput"):
        from .reports import ReportWriter

        plugins.register(ReportWriter(config), "distrepro-reports")
    plugins.register(ExperimentSummary(), "distrepro-experiments")  # A marker may ask to explore.


class Controller:
    """The plugin that gives each `dist` test its worlds, and puts their verdicts on its report.

    It owns the session's one `Launcher`, which is made only when a test needs it.
    """

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.settings = config.stash[SETTINGS]
        self.timeouts = Timeouts()
        self._item: pytest.Item | None = None
        self._notices: list[str] = []
        self._described = False
        self._sizes = self.settings.sizes or (DEFAULT_RANKS,)
        self._cluster: Cluster | None = None
        only_lists = config.option.help or config.option.markers or config.option.collectonly
        if self.settings.multinode and not only_lists:
            from .multinode import join

            self._cluster = join(config, self._host())
        if self.settings.backend != AUTO or self.settings.virtual_gpus:
            self._check_devices(build=not only_lists)

    def _check_devices(self, *, build: bool) -> None:
        """Refuse a backend that cannot run here before any test starts."""
        try:
            largest = self._choose(max(self._sizes)).spec
            if self.settings.virtual_gpus and build:
                self._prepare_virtual_gpus()
        except InputError as error:
            option = "--dist-weightless" if self.settings.weightless else "--dist-virtual-gpus"
            raise pytest.UsageError(f"{option}: {error}") from None
        if obstacle := devices.unmet_need(largest):
            raise pytest.UsageError(f"--dist-backend=nccl cannot run here: {obstacle}")

    def _prepare_virtual_gpus(self) -> None:
        """Build the virtual GPUs now, while output is not yet captured and no test's clock runs."""
        from ... import _virtual
        from ..._launch.launcher import print_notice

        _virtual.variables(max(self._sizes), os.environ, print_notice)
        devices.session_is_virtual = True
        self.config.add_cleanup(lambda: setattr(devices, "session_is_virtual", False))

    def _choose(self, size: int) -> devices.Choice:
        settings = self.settings
        spec = WorldSpec(
            size, settings.backend, weightless=settings.weightless, gpu_memory=settings.gpu_memory
        )
        return devices.choose(spec, share_gpus=settings.share_gpus, virtual=settings.virtual_gpus)

    def _host(self) -> PytestHost:
        """Return what starts a pytest like this one in a template."""
        from ..worker.jobs import PytestHost

        given = self.config.invocation_params
        named = (plugin for plugin in given.plugins or () if isinstance(plugin, str))
        return PytestHost(tuple(map(str, given.args)), tuple(named))

    @cached_property
    def launcher(self) -> Launcher:
        from ..._launch.launcher import Launcher

        config = self.config
        core_locks = None
        if hasattr(config, "workerinput"):  # xdist's workers have their folders side by side.
            core_locks = compat.temporary_paths(config).getbasetemp().parent
        folder = config.invocation_params.dir
        launcher = Launcher(
            self._host(),
            folder,
            say=self._notices.append,
            core_locks=core_locks,
            cluster=self._cluster,
            reuse=self.settings.reuse,
        )
        config.add_cleanup(launcher.close)
        return launcher

    def current_worlds(self) -> Worlds:
        """Return the worlds of the test that is running."""
        from .worlds import Worlds

        assert self._item is not None
        if _WORLDS not in self._item.stash:
            self._item.stash[_WORLDS] = Worlds(self._item, self.launcher, self.timeouts)
        return self._item.stash[_WORLDS]

    def _describe_settings(self) -> list[str]:
        """Return the line that names the ranks, backend and seed, the first time that it is due.

        Choosing the backend runs `nvidia-smi`, so call this only if some test needs a world.
        """
        if self._described or self.config.option.no_header or self.config.get_verbosity() < 0:
            return []
        self._described = True
        choices = [self._choose(size) for size in self._sizes]
        if len({choice.spec.backend for choice in choices}) == 1:
            choices = [self._choose(max(self._sizes))]
        backends = ", ".join(f"{spec.backend} ({why})" for spec, why in choices)
        ranks = ",".join(map(str, self._sizes))
        return [f"distrepro: ranks {ranks}, backend {backends}, --dist-seed={self.settings.seed}"]

    def pytest_report_collectionfinish(self, items: Sequence[pytest.Item]) -> list[str]:
        if self.config.option.collectonly or hasattr(self.config, "workerinput"):
            return []
        if not any(map(demand.needs_world, items)):
            return []
        return self._describe_settings()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """Give each of xdist's workers this session's seed."""
        node.workerinput["dist_seed"] = self.settings.seed

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        """Let the templates import torch while this process imports the test module."""
        if "launcher" not in vars(self) and demand.will_need_world(collector):
            self.launcher.warm_up(self._choose(max(self._sizes)).spec)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Take over a `dist` test before pytest sets up its fixtures, which belong in the ranks."""
        self._item = item
        if is_marked(item):
            from .proxy import Proxy

            assert isinstance(item, pytest.Function)
            Proxy(item, self.current_worlds()).shadow()
        elif "dist_run" in getattr(item, "fixturenames", ()):
            from .given import allow_for_worlds

            allow_for_worlds(item)
        elif "launcher" in vars(self):
            self.launcher.release_gpus()

    # Outermost, so as to see the outcome after xfail marks and subtests have had their say.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if worlds := item.stash.get(_WORLDS, None):
            from .summary import amend_report

            amend_report(report, call, worlds)
            if report.failed or call.excinfo:  # Perhaps for a reason that the ranks never saw.
                self.launcher.retire()
            if call.when == "teardown":
                del item.stash[_WORLDS]
        if self._notices and call.when == "teardown":
            report.dist_notices = self._notices[:]  # type: ignore[attr-defined]
            self._notices.clear()
        return report

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        reports: list[Any] = []
        for of_one_outcome in terminalreporter.stats.values():
            reports += of_one_outcome
        if any(hasattr(report, "dist_entry") for report in reports):
            # Under xdist this process collects nothing, so it learns only now that worlds ran.
            for line in self._describe_settings():
                terminalreporter.line(line)
        notices: list[str] = []
        for report in reports:
            notices += getattr(report, "dist_notices", ())
        for notice in dict.fromkeys(notices):
            terminalreporter.line(f"distrepro: {notice}", yellow=True)
