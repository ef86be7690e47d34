"""Runs a command on this node, and watches it from a thread that the job can do without."""

from __future__ import annotations

import logging
import os
import resource
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from .._attach import spool
from .._record.gpu import cuda_log
from .._report.wording import watching
from .._supervise.clock import Clock
from .command import Command
from .monitor import WatchSettings
from .node import LONGEST_FAREWELL, Node, Shared
from .relay import SpoolRelay

_log = logging.getLogger(__name__)


class Watched(NamedTuple):
    status: int
    findings: list[dict[str, Any]]
    watched: bool  # Some rank was recorded here, and nothing ended the recording early.


def watch(
    arguments: Sequence[str],
    variables: Mapping[str, str],
    root: Path | None,
    settings: WatchSettings,
    stdout: int | None = None,
) -> Watched:
    """Without a `root` to share, the node is alone and nothing is kept."""
    clock = Clock()
    try:
        relay = SpoolRelay(clock)
    except OSError as error:
        spool.warn(f"there is no room for the ranks' records ({error})")
        relay = None
    link = Shared(_say, lambda pid: command.dump_stacks(pid))
    try:
        if relay:
            cuda_log.build(relay.spool)
            variables = _with_recorder(variables, relay.spool)
        command: Command = Command(arguments, variables, stdout, link.signalled.set)
        _prepare_to_watch()
        watching_with = root, relay, link, settings, clock
        thread = threading.Thread(target=_watch, args=watching_with, daemon=True)
        thread.start()
        status = _run_to_its_end(command, link)
        link.exited.set()
        give_up = clock.now() + LONGEST_FAREWELL
        while thread.is_alive() and clock.now() < give_up and not command.is_asked_to_end:
            thread.join(0.1)
        command.close()
        is_whole = bool(relay and not relay.warning.is_given)
    finally:
        if relay:
            relay.close()
    has_heard = bool(relay and relay.has_heard)
    if is_whole and not has_heard:
        _say(watching.NOTHING_WATCHED)
    has_fault = any(finding["severity"] == "error" for finding in link.findings)
    if has_fault and not status:
        _say(watching.FAILED_FOR_A_FINDING)
    return Watched(status or int(has_fault), link.findings, is_whole and has_heard)


def _with_recorder(variables: Mapping[str, str], folder: Path) -> dict[str, str]:
    path = spool.with_startup(variables.get("PYTHONPATH"))
    return {**variables, spool.VARIABLE: str(folder), spool.BELOW_A_RANK: "", "PYTHONPATH": path}


def _prepare_to_watch() -> None:
    """Only now, or the command would inherit these."""
    os.umask(0o077)
    with suppress(OSError, ValueError):  # Each rank takes a descriptor.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _run_to_its_end(command: Command, link: Shared) -> int:
    while (status := command.wait(0.05)) is None:
        if link.stop.is_set():
            link.signalled.set()
            command.end()
            _say(watching.stopped(_last_verdict(link.findings)))
            return 1
    return status


def _last_verdict(findings: list[dict[str, Any]]) -> str:
    """The root cause in the world that was reported last."""
    standing = [each for each in findings if not each.get("withdrawn")]
    return str(next(each for each in standing if each["world"] == standing[-1]["world"])["message"])


def _watch(
    root: Path | None, relay: SpoolRelay | None, link: Shared, settings: WatchSettings, clock: Clock
) -> None:
    if relay is None:
        return
    try:
        folder = root or relay.spool / spool.OWN_FOLDER
        Node(folder, relay, link, settings, clock).run()
    except Exception as error:
        _log.debug("the watcher failed", exc_info=True)
        problem = f"cannot keep the records ({error})"
        if not isinstance(error, OSError):
            problem = f"the watcher failed ({error!r})"
        relay.warning.give(problem)
        relay.close()


def _say(text: str) -> None:
    with suppress(OSError):  # Whoever reads the job's output may have gone.
        print(text, file=sys.stderr, flush=True)
