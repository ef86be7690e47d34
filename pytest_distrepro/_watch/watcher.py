"""Runs the user's command on this node, and watches it from a second thread.

The main thread only waits for the command, passes signals on, and ends it for `--stop`. Whatever
goes wrong in the watching thread costs one warning, and the job goes on.
"""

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
from .command import JobCommand
from .monitor import WatchSettings
from .node import LONGEST_EXIT, CommandLink, Node
from .relay import SpoolRelay

_log = logging.getLogger(__name__)


class WatchResult(NamedTuple):
    status: int
    findings: list[dict[str, Any]]  # As in the JSON.
    watched: bool  # Some rank was recorded here, and nothing ended the recording early.
    peak_gpu_bytes: list[int | None]  # By rank, of the last world on virtual GPUs.


def watch(
    arguments: Sequence[str],
    variables: Mapping[str, str],
    root: Path | None,
    settings: WatchSettings,
    stdout: int | None = None,
) -> WatchResult:
    """Run a command to its end, and watch the ranks below it.

    `root` is the folder that the job's nodes share. Without one, this node is alone, and nothing is
    kept.
    """
    clock = Clock()
    relay = _open_spool(clock)
    link = CommandLink(_say, lambda pid: command.dump_stacks(pid))
    try:
        if relay:
            cuda_log.build(relay.spool)
            variables = _with_recorder(variables, relay.spool)
        command: JobCommand = JobCommand(arguments, variables, stdout, link.signalled.set)
        _prepare_to_watch()
        thread = threading.Thread(
            target=_watch, args=(root, relay, link, settings, clock), daemon=True
        )
        thread.start()
        status = _run_to_its_end(command, link)
        link.exited.set()
        _wait_for_last_verdicts(thread, command, clock)
        command.close()
        has_given_up = relay is None or relay.warning.is_given
    finally:
        if relay:
            relay.close()

    has_heard = relay is not None and relay.has_heard
    if not has_given_up and not has_heard:
        _say(watching.NOTHING_WATCHED)
    if status == 0 and any(finding["severity"] == "error" for finding in link.findings):
        _say(watching.FAILED_FOR_A_FINDING)
        status = 1
    watched = has_heard and not has_given_up
    return WatchResult(status, link.findings, watched, link.peak_gpu_bytes)


def _open_spool(clock: Clock) -> SpoolRelay | None:
    try:
        return SpoolRelay(clock)
    except OSError as error:
        spool.warn(f"there is no room for the ranks' records ({error})")
        return None


def _with_recorder(variables: Mapping[str, str], folder: Path) -> dict[str, str]:
    """Return the variables under which Python processes record themselves into a spool."""
    path = spool.with_startup(variables.get("PYTHONPATH"))
    return {**variables, spool.VARIABLE: str(folder), spool.BELOW_A_RANK: "", "PYTHONPATH": path}


def _prepare_to_watch() -> None:
    """Make our files private, and allow a descriptor for each rank.

    The command must have been started by now, or it would inherit both.
    """
    os.umask(0o077)
    with suppress(OSError, ValueError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _run_to_its_end(command: JobCommand, link: CommandLink) -> int:
    """Return the command's exit status, or 1 if it had to be ended for `--stop`."""
    while (status := command.wait(0.05)) is None:
        if link.stop_for is not None:
            link.signalled.set()
            command.end()
            _say(watching.stopped(link.stop_for))
            return 1
    return status


def _wait_for_last_verdicts(thread: threading.Thread, command: JobCommand, clock: Clock) -> None:
    """Wait until the node is dismissed, unless the folder hangs or the user signals again."""
    deadline = clock.now() + LONGEST_EXIT
    while thread.is_alive() and clock.now() < deadline and not command.is_asked_to_end:
        thread.join(0.1)


def _watch(
    root: Path | None,
    relay: SpoolRelay | None,
    link: CommandLink,
    settings: WatchSettings,
    clock: Clock,
) -> None:
    if relay is None:
        return
    try:
        folder = root or relay.spool / spool.OWN_FOLDER
        Node(folder, relay, link, settings, clock).run()
    except Exception as error:
        _log.debug("the watcher failed", exc_info=True)
        if isinstance(error, OSError):
            relay.warning.give(f"cannot keep the records ({error})")
        else:
            relay.warning.give(f"the watcher failed ({error!r})")
        relay.close()


def _say(text: str) -> None:
    with suppress(OSError):  # Whoever reads the job's output may have gone.
        print(text, file=sys.stderr, flush=True)
