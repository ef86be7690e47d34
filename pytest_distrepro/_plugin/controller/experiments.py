"""Shows what came of repeats, arms and explorations, and how far an exploration has got."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import pytest

from ..options import SETTINGS

_QUIET_SECONDS = 10  # Most explorations end sooner than this, and need no line of progress.
_TOLD_OF_FILES = pytest.StashKey[bool]()


class ExperimentSummary:
    def __init__(self) -> None:
        self._repeats: dict[str, list[dict[str, Any]]] = {}
        self._explorations: dict[str, list[dict[str, Any]]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        entry = getattr(report, "dist_entry", {})
        if repeats := entry.get("repeats"):
            self._repeats[report.nodeid] = repeats
        if explorations := entry.get("explorations"):
            self._explorations[report.nodeid] = explorations

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._repeats:
            terminalreporter.section("repeated runs")
        for nodeid, repeats in self._repeats.items():
            terminalreporter.line(nodeid)
            for arm in repeats:
                terminalreporter.line(f"  {arm['summary']}", red=bool(arm["failures"]))
        if self._explorations:
            terminalreporter.section("explorations")
        for nodeid, explorations in self._explorations.items():
            terminalreporter.line(nodeid)
            # Under Hypothesis there is one for each example, and most are alike.
            for each in {each["summary"]: each for each in explorations}.values():
                terminalreporter.line(f"  {each['summary']}", yellow=bool(each["left_out"]))


def progress_for(item: pytest.Item) -> Callable[[str], None]:
    """Return a function that shows an exploration's progress, at most every few seconds.

    If reruns cannot be kept from the user's files, this says so at once, once in a session.
    """
    from ..._trials.explore.exploration import unprotected_files

    config = item.config
    if _TOLD_OF_FILES not in config.stash:
        config.stash[_TOLD_OF_FILES] = True
        if notice := unprotected_files(is_multinode=config.stash[SETTINGS].multinode):
            _show_now(config, notice)
    shown_at = time.monotonic()

    def show(text: str) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at > _QUIET_SECONDS and config.get_verbosity() >= 0:
            shown_at = time.monotonic()
            _show_now(config, f"{item.name}: {text}")

    return show


def _show_now(config: pytest.Config, text: str) -> None:
    """Print past pytest's capture, to standard error, which xdist's workers share too."""
    capture = config.pluginmanager.get_plugin("capturemanager")
    with capture.global_and_fixture_disabled() if capture else nullcontext():
        print(f"\ndistrepro: {text}", file=sys.stderr, flush=True)
