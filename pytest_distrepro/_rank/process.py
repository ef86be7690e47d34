"""Makes a new process look as if torchrun had started it, and makes it report a sudden end."""

from __future__ import annotations

import errno
import faulthandler
import os
import posix
import random
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch

from .._model.channel import (
    CANNOT_WRITE,
    EventWriter,
    Exiting,
    RankEvent,
    RankStart,
    StreamName,
    stream_path,
)
from .._model.records import Group
from .._record import stack_dumps
from .._record.recorder import Recorder
from .._record.stacks import user_stack
from . import exiting, scratch
from .children import Children

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_GENERATORS: dict[str, Any] = {"random": random, "numpy": numpy.random}
_seeded_by_user: set[str] = set()
_before_fork: dict[str, Any] = {}
_torch_seed = torch.initial_seed()


def notice_seeding() -> None:
    """Have a template note which random generators the user's modules seed as they are imported.

    A module that does so means all ranks to share the seed, so `reseed` leaves those generators
    alone.
    """

    def noting(name: str, seed: Callable[..., Any]) -> Callable[..., Any]:
        def seed_and_tell(*args: Any, **kwargs: Any) -> Any:
            _seeded_by_user.add(name)
            return seed(*args, **kwargs)

        return seed_and_tell

    for name, module in _GENERATORS.items():
        module.seed = noting(name, module.seed)
    # Python reseeds `random` in a forked child, which would undo the user's seed.
    os.register_at_fork(before=lambda: _before_fork.update(random=random.getstate()))


def reseed(start: RankStart) -> None:
    """Give this rank its own random state, which follows from the world's seed.

    Forked ranks would share their state. torchrun's do not, and sharing it would hide real bugs.
    """
    seed = random.Random(f"rank {start.spec.seed} {start.rank}").getrandbits(32)
    if "random" in _seeded_by_user and _before_fork:
        random.setstate(_before_fork["random"])
    for name in _GENERATORS.keys() - _seeded_by_user:
        _GENERATORS[name].seed(seed)
        _seeded_by_user.discard(name)  # That call was ours.
    if torch.initial_seed() == _torch_seed:
        # torch.manual_seed would spend 14 ms on a stack trace for each kind of device.
        torch.default_generator.manual_seed(seed)
        if start.spec.semantics.on_gpu:
            torch.cuda.manual_seed_all(seed)


class Generators:
    """The state of the random generators as the imports left it, kept for a reused rank."""

    def __init__(self) -> None:
        self._seeded = set(_seeded_by_user)
        self._random = _before_fork.get("random") or random.getstate()
        self._numpy, self._torch = numpy.random.get_state(), torch.get_rng_state()

    def restore(self) -> None:
        _seeded_by_user.intersection_update(self._seeded)
        _before_fork.clear()
        random.setstate(self._random)
        numpy.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(torch.initial_seed())


def enter_surroundings(start: RankStart) -> None:
    """Change to the world's working folder, and set this rank's environment variables."""
    os.chdir(start.cwd)
    for name, value in start.variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def take_over(start: RankStart) -> None:
    """Detach this process from its template, and send its output and stack dumps to its files."""
    os.setsid()
    exiting.start_afresh()
    enter_surroundings(start)
    # Ranks on several nodes could not see each other's overlays.
    if start.spec.scratch and os.environ["GROUP_WORLD_SIZE"] == "1":
        scratch.enter(start.folder, start.spec.kept_folder)
        os.chdir(start.cwd)  # The working folder is still the one below the overlay.
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
    outputs: dict[int, StreamName] = {1: "stdout", 2: "stderr"}
    for target, stream in outputs.items():
        descriptor = os.open(stream_path(start.folder, start.rank, stream), flags)
        os.dup2(descriptor, target)
        os.close(descriptor)
    # Python's own signal handlers do not run while a collective blocks. faulthandler's do.
    faults = os.open(stream_path(start.folder, start.rank, "faults"), flags)
    faulthandler.enable(faults)
    stack_dumps.write_to(faults)
    faulthandler.register(signal.SIGTERM, faults, chain=True)
    os.register_at_fork(after_in_child=_stop_dumping)


def _stop_dumping() -> None:
    """Keep a child's stacks, such as those of a terminated worker, out of the rank's dump file."""
    faulthandler.unregister(signal.SIGTERM)
    faulthandler.enable(2)


class RankEvents(EventWriter):
    """Writes a rank's events, and ends the rank if the disk is full.

    No verdict would hold once an event is lost, and the exit status is the only way left to say so.
    """

    def __init__(self, path: Path, children: Children) -> None:
        super().__init__(path)
        self._children = children

    def send(self, event: RankEvent) -> None:
        if type(event) is Group:
            self._children.note_group()
        super().send(event)

    def _write(self, data: bytes) -> None:
        try:
            if os.write(self._fd, data) == len(data):
                return
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
        posix._exit(CANNOT_WRITE)  # `os._exit` is ours by now, and would write an event.


def report_sudden_exits(recorder: Recorder) -> None:
    """Report the line at which the rank ends itself by `os._exit` or `os.kill`."""
    exit_now, kill = os._exit, os.kill

    def tell() -> None:
        recorder.report_earlier(sys.exception())
        recorder.events.send(Exiting(user_stack(sys._getframe())))

    def _exit(status: int) -> None:
        tell()
        exit_now(status)

    def _kill(pid: int, number: int, /) -> None:
        if pid == os.getpid() and number and not callable(signal.getsignal(number)):
            tell()
        kill(pid, number)

    os._exit, os.kill = _exit, _kill  # type: ignore[assignment]
