"""Reads the stacks of a job that is still running, with py-spy.

Many processes below a launcher have loaded torch without being ranks: the launcher itself, a
DataLoader's workers, compilers and managers. They stand still too, and have to be left out.
"""

from __future__ import annotations

import linecache
import os
import shutil
import subprocess
import sysconfig
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from .._model import backends
from .._model.errors import InputError
from .._model.events import LogEvent, LogEventKind
from .._model.records import Frame
from .._model.run import Ending, Evidence, RankLog, Run, Status
from .calls import world_size
from .logs import stacks

_PATIENCE = 60  # Seconds for one process.
_SAMPLES = 8
_SECONDS_BETWEEN = 0.25
# A process group starts threads, whose names begin like this. A forked child has none of them.
_BACKEND_THREADS = {"pt_nccl": backends.NCCL, "pt_gloo": backends.GLOO, "gloo_": backends.GLOO}
_REFUSED = (
    "this user may not read the memory of process {}. Run the command with sudo; or set"
    " kernel.yama.ptrace_scope to 0; or start the container with --cap-add=SYS_PTRACE"
)


class _SpiedVariable(msgspec.Struct):
    name: str
    repr: str | None = None


class _SpiedFrame(msgspec.Struct):
    name: str
    filename: str
    line: int
    locals: list[_SpiedVariable] | None = None

    @property
    def is_spawn_wrapper(self) -> bool:
        return self.name == "_wrap" and self.filename.endswith("torch/multiprocessing/spawn.py")


class _SpiedThread(msgspec.Struct):
    frames: list[_SpiedFrame]  # The innermost comes first.
    thread_name: str | None = None


@dataclass
class _TorchProcess:
    process: psutil.Process
    ancestors: set[int]
    frames: list[Frame]  # Of the thread that says the most, with the innermost first.
    backends: set[str]  # Of the process groups that it has made.
    rank: int | None
    is_guessed: bool  # The rank is its number on this node.

    @property
    def has_joined(self) -> bool:
        return bool(self.backends or stacks.waiting_call(self.frames))


def read_processes(pid: int, given_size: int | None) -> tuple[str, Run]:
    """Return a run of the ranks at or below `pid`. Each is paused while it is read."""
    spy = _py_spy()
    try:
        root = psutil.Process(pid)
        family = [root, *root.children(recursive=True)]
    except (psutil.NoSuchProcess, ValueError, OverflowError):
        raise InputError(f"there is no process {pid}") from None

    with_torch = []
    for process in family:
        if found := _inspect(spy, process):
            with_torch.append(found)
    ranks = _ranks_among(with_torch)
    if not ranks:
        raise InputError(f"no rank runs at or below process {pid}: give the launcher's id")
    if _all_move(spy, ranks):
        raise InputError(
            f"every rank below process {pid} is moving, so there is no hang to explain."
            " To catch one that comes later, start the job under `distrepro watch`"
        )

    highest = max(each.rank or 0 for each in ranks)
    size = world_size(max(len(ranks), highest + 1), given_size)
    used = set[str]().union(*(each.backends for each in ranks))
    backend = backends.GLOO if used == {backends.GLOO.name} else backends.NCCL
    run = Run(
        [RankLog(rank, Status.UNHEARD) for rank in range(size)],
        backend=backend.name,
        ending=Ending.POSTMORTEM,
        evidence=Evidence("log", events=list(map(_event_of, ranks))),
    )
    return f"the processes below {pid}", run


def _ranks_among(processes: list[_TorchProcess]) -> list[_TorchProcess]:
    """Return the ranks. One that has not joined yet is known by its number or by its family."""
    processes = [each for each in processes if not stacks.is_helper(each.frames)]
    ranks = [each for each in processes if each.has_joined]
    numbers = {each.rank for each in ranks}
    for each in processes:  # A parent comes before its children, which inherit its variables.
        if each.rank is not None and each.rank not in numbers:
            ranks.append(each)
            numbers.add(each.rank)
    if numbers - {None}:
        _number_the_parent(ranks)
        return ranks

    # Nothing is numbered, so the others count if they are the known ranks' siblings.
    parents = {frozenset(each.ancestors) for each in ranks}
    if parents:
        return [each for each in processes if frozenset(each.ancestors) in parents]
    ancestors = set[int]().union(*(each.ancestors for each in processes))
    return [each for each in processes if each.process.pid not in ancestors]


def _number_the_parent(ranks: list[_TorchProcess]) -> None:
    """Make rank 0 of the one rank without a number, if it has started all the others.

    Lightning's first rank starts the others, and has no number in its own environment.
    """
    unnumbered = [each for each in ranks if each.rank is None]
    numbered = [each for each in ranks if each.rank is not None]
    if len(unnumbered) != 1 or any(each.rank == 0 for each in numbered):
        return
    (parent,) = unnumbered
    if all(parent.process.pid in each.ancestors for each in numbered):
        parent.rank = 0
        parent.is_guessed = True


def _event_of(rank: _TorchProcess) -> LogEvent:
    event = LogEvent(LogEventKind.SEEN, rank=rank.rank, guessed=rank.is_guessed)
    if rank.rank is None:
        event.process = f"pid {rank.process.pid}"
    # Unlike a log's, these files are on this machine.
    frames = []
    for frame in rank.frames:
        code = linecache.getline(frame.file, frame.line).strip()
        frames.append(frame._replace(code=code))
    stacks.locate(event, frames)
    return event


def _all_move(spy: str, ranks: list[_TorchProcess]) -> bool:
    """Return whether every rank's stack changes within a few samples.

    One stack cannot tell a rank that is stuck in a call from one that is passing through it. A rank
    that has moved once is not sampled again.
    """
    still = ranks
    for _ in range(_SAMPLES):
        time.sleep(_SECONDS_BETWEEN)
        still = [each for each in still if _frames(_dump(spy, each.process)) == each.frames]
        if not still:
            return True
    return False


def _inspect(spy: str, process: psutil.Process) -> _TorchProcess | None:
    """Return what is known of a process, if it is alive and has loaded torch."""
    try:
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            if b"libtorch_python" not in Path(f"/proc/{process.pid}/maps").read_bytes():
                return None
            threads = _dump(spy, process)
            ancestors = {parent.pid for parent in process.parents()}
            rank, is_guessed = _rank_of(spy, process, threads)
            used = _backends_of(process)
            return _TorchProcess(process, ancestors, _frames(threads), used, rank, is_guessed)
    except (psutil.AccessDenied, PermissionError):
        raise InputError(_REFUSED.format(process.pid)) from None
    return None


def _rank_of(
    spy: str, process: psutil.Process, threads: list[_SpiedThread]
) -> tuple[int | None, bool]:
    """Return a process's rank if it shows, and whether that is only its number on this node."""
    for thread in threads:
        if any(frame.is_spawn_wrapper for frame in thread.frames):
            return _spawn_index(_dump(spy, process, "--locals")), True
    variables = process.environ()
    for name in ("RANK", "LOCAL_RANK"):
        if variables.get(name, "").isdecimal():
            return int(variables[name]), name != "RANK"
    return None, False


def _spawn_index(threads: list[_SpiedThread]) -> int | None:
    """Return the number that `mp.spawn` passed to its function. It sets no variable."""
    for thread in threads:
        for frame in thread.frames:
            values = {variable.name: variable.repr or "" for variable in frame.locals or ()}
            if frame.is_spawn_wrapper and values.get("i", "").isdecimal():
                return int(values["i"])
    return None


def _backends_of(process: psutil.Process) -> set[str]:
    """Return the backends of the process's groups, going by the names of its threads."""
    used = set()
    for task in Path(f"/proc/{process.pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # The thread has ended.
            name = (task / "comm").read_text(errors="replace")
            for start, backend in _BACKEND_THREADS.items():
                if name.startswith(start):
                    used.add(backend.name)
    return used


def _frames(spied: list[_SpiedThread]) -> list[Frame]:
    threads = []
    for thread in spied:
        frames = [Frame(frame.filename, frame.line, frame.name) for frame in thread.frames]
        threads.append(stacks.Thread(thread.thread_name or "", frames=frames))
    if not threads:
        return []
    return stacks.telling_thread(threads).frames


def _py_spy() -> str:
    """Return the path of py-spy.

    It may be in our environment while that is not active, as under sudo.
    """
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if spy := shutil.which("py-spy", path=path):
        return spy
    raise InputError("--pid needs py-spy: pip install py-spy")


def _dump(spy: str, process: psutil.Process, *options: str) -> list[_SpiedThread]:
    """Return a process's threads, or none if it has ended."""
    command = [spy, "dump", "--json", f"--pid={process.pid}", *options]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_PATIENCE
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"py-spy could not read process {process.pid} in {_PATIENCE} s") from None
    if done.returncode == 0:
        return msgspec.json.decode(done.stdout, type=list[_SpiedThread])
    if not process.is_running():
        return []
    if "permission denied" in done.stderr.lower() or "not permitted" in done.stderr:
        raise InputError(_REFUSED.format(process.pid))
    problem = done.stderr.strip().partition("\n")[0]
    raise InputError(f"py-spy could not read process {process.pid}: {problem}")
