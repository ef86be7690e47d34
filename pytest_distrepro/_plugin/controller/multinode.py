"""`--dist-multinode`: node 0's pytest runs the session, and the others only start ranks for it."""

from __future__ import annotations

import os
from pathlib import Path

import pytest

from ..._launch.cluster.nodes import Cluster, follow, lead
from ..._launch.cluster.rendezvous import find_seat
from ..._launch.forkserver.messages import Host
from ..._launch.launcher import print_notice
from ..._launch.machine import Machine
from ..._model.errors import InputError
from ..options import SETTINGS


def join(config: pytest.Config, host: Host) -> Cluster:
    """Meet the other nodes, and return the cluster.

    This returns only on node 0. The others serve it and then exit, before any plugin opens a report
    or a cache.
    """
    if getattr(config.option, "numprocesses", None):
        raise pytest.UsageError("--dist-multinode runs one test at a time: leave out xdist's -n")
    root = _root(config)
    timeout = config.stash[SETTINGS].timeout
    try:
        seat = find_seat(os.environ)
        if seat.node:
            machine = Machine(host, config.invocation_params.dir, print_notice)
            status, why = follow(seat, root, timeout, machine)
            pytest.exit(f"distrepro: node {seat.node}: {why}", status)
        cluster = lead(seat, root, timeout, pytest.ExitCode.USAGE_ERROR)
    except InputError as error:
        raise pytest.UsageError(f"--dist-multinode: {error}") from None
    config.pluginmanager.register(_Leader(config, cluster), "distrepro-nodes")
    return cluster


def _root(config: pytest.Config) -> Path:
    """Return the checkout's folder. Without an ini file, pytest's root may be below it."""
    here = config.invocation_params.dir
    return here if config.rootpath.is_relative_to(here) else config.rootpath


class _Leader:
    """The plugin that stops the session if a node is lost, and at its end dismisses the others."""

    def __init__(self, config: pytest.Config, cluster: Cluster) -> None:
        self._cluster = cluster
        self._session: pytest.Session | None = None
        config.add_cleanup(self._finish)  # After the reports are written.

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    def pytest_report_header(self) -> str:
        return f"distrepro: nodes {', '.join(self._cluster.hosts)}"

    def pytest_runtest_logfinish(self) -> None:
        if self._session and (failure := self._cluster.failure):
            self._session.shouldfail = f"distrepro: {failure}"

    def _finish(self) -> None:
        session = self._session
        self._cluster.finish(session.exitstatus if session else pytest.ExitCode.USAGE_ERROR)
