"""Reads the stacks of a job that is still running, with py-spy."""

from __future__ import annotations

import io
import linecache
import os
import shutil
import subprocess
import sysconfig
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from .._model.errors import InputError
from .._model.events import Event
from .._model.run import Run
from .files import Source
from .logs.evidence import log_evidence
from .logs.runs import split_runs
from .logs.scan import scan

_PATIENCE = 60  # Seconds for one process.
_LOOKS, _BETWEEN_LOOKS = 8, 0.25  # Seconds.
_REFUSED = (
    "this user may not read the memory of process {}. Run the command with sudo; or set"
    " kernel.yama.ptrace_scope to 0; or start the container with --cap-add=SYS_PTRACE"
)


def read_processes(pid: int, ranks: int | None) -> tuple[str, Run]:
    """Of every torch process at or below `pid`. Each is paused for the moment that it is read."""
    spy = _py_spy()
    try:
        root = psutil.Process(pid)
        family = [root, *root.children(recursive=True)]
    except (psutil.NoSuchProcess, ValueError, OverflowError):
        raise InputError(f"there is no process {pid}") from None
    stacks = {process: text for process in family if (text := _labelled_stacks(spy, process))}
    text = "".join(stacks.values())
    name = f"the processes below {pid}"
    stories = split_runs([scan(Source(name, b"", io.BytesIO(text.encode())))])
    if not stories:
        raise InputError(f"no rank runs at or below process {pid}: give the launcher's id")
    if _all_move(spy, {each: stacks[each] for each in _ranks_among(stacks, root)}):
        raise InputError(
            f"every rank below process {pid} is moving, so there is no hang to explain."
            " To catch one that comes later, start the job under `distrepro watch`"
        )
    run = log_evidence(stories[-1], ranks)
    run.evidence.events[:] = map(_with_source, run.evidence.events)
    return name, run


def _ranks_among(stacks: dict[psutil.Process, str], root: psutil.Process) -> list[psutil.Process]:
    """A launcher and a DataLoader's workers have loaded torch too, and may well stand still."""
    labelled = [process for process, text in stacks.items() if text.startswith("[rank")]
    below = labelled or [process for process in stacks if process != root]
    return [process for process in below if _parent(process) not in below]


def _parent(process: psutil.Process) -> psutil.Process | None:
    with suppress(psutil.NoSuchProcess):
        return process.parent()
    return None


def _all_move(spy: str, stacks: dict[psutil.Process, str]) -> bool:
    """One look cannot tell a rank that is stuck in a call from one that is passing through it."""
    still = {process: _main_thread(text) for process, text in stacks.items()}
    for _ in range(_LOOKS if stacks else 0):
        time.sleep(_BETWEEN_LOOKS)
        now = {process: _main_thread(_labelled_stacks(spy, process)) for process in still}
        still = {process: frames for process, frames in still.items() if now[process] == frames}
        if not still:
            return True
    return False


def _main_thread(stacks: str) -> list[str]:
    """Its frames. py-spy lists it first, under a line that changes as it runs or sleeps."""
    return "".join(stacks.split("Thread ")[1:2]).splitlines()[1:]


def _with_source(event: Event) -> Event:
    """Unlike a log's, these files are on this machine."""
    stack = (f._replace(code=linecache.getline(f.file, f.line).strip()) for f in event.stack)
    return replace(event, stack=tuple(stack))


def _py_spy() -> str:
    """It may be installed beside us, in an environment that is not active, as under sudo."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if spy := shutil.which("py-spy", path=path):
        return spy
    raise InputError("--pid needs py-spy: pip install py-spy")


def _labelled_stacks(spy: str, process: psutil.Process) -> str:
    """Nothing, unless it is a live process that has loaded torch."""
    try:
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            if b"libtorch_python" in Path(f"/proc/{process.pid}/maps").read_bytes():
                rank = process.environ().get("RANK", "")
                label = f"[rank{rank}]: " if rank.isdecimal() else ""
                return "".join(f"{label}{line}\n" for line in _stacks(spy, process).splitlines())
    except (psutil.AccessDenied, PermissionError):
        raise InputError(_REFUSED.format(process.pid)) from None
    return ""


def _stacks(spy: str, process: psutil.Process) -> str:
    command = [spy, "dump", "--full-filenames", f"--pid={process.pid}"]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_PATIENCE
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"py-spy could not read process {process.pid} in {_PATIENCE} s") from None
    if done.returncode == 0 or not process.is_running():
        return done.stdout
    if "permission denied" in done.stderr.lower() or "not permitted" in done.stderr:
        raise PermissionError
    problem = done.stderr.strip().partition("\n")[0]
    raise InputError(f"py-spy could not read process {process.pid}: {problem}")
