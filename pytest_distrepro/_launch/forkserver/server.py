"""A template process: it imports torch and the test's module once, then forks ranks on demand.

Run as `server.py SOCKET FOLDER`, or as `server.py FILE` to become one rank without a fork.
"""

from __future__ import annotations

import gc
import os
import pickle
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import NoReturn

from ..._model.channel import RankStart
from ..._model.errors import InputError
from ..._record import stack_dumps
from . import cleanup, warming
from .messages import DumpStacks, End, Exited, Load, Loaded, LoadFailed, Setup, Start
from .safety import ForkSafety

_REAP_EVERY = 0.01  # Seconds, while ranks run.
_FORKS_WORTH_HUGE_PAGES = 12  # They cost a third of a second, which a short run would not regain.
_FIRST_VARIABLES = dict(os.environ)  # Before any import has changed them.


class Template:
    """A template's loop, which does what the launcher asks and reports ranks' exits."""

    def __init__(self, launcher: Connection, setup: Setup, safety: ForkSafety) -> None:
        self._launcher, self._setup, self._safety = launcher, setup, safety
        safety.watch_cuda()
        self._preload = pickle.dumps(None)
        self._unsafe: str | None = None
        self._ranks: dict[int, int] = {}  # Process ids.
        self._forks, self._has_huge_pages = 0, False
        self._training = warming.TrainingDemand()
        self._helpers = cleanup.descendants()  # Started on import, so not a world's to end.

    def serve(self) -> NoReturn:
        while True:
            self._reap()
            if not self._launcher.poll(_REAP_EVERY if self._ranks else None):
                continue
            match self._launcher.recv():
                case Load(preload):
                    self._launcher.send(self._load(preload))
                case Start(start, listener_follows=True):
                    self._start(start, recv_handle(self._launcher))
                case Start(start):
                    self._start(start, None)
                case DumpStacks(rank) if rank in self._ranks:
                    stack_dumps.request(self._ranks[rank])
                case End():
                    self._end()
                    self._launcher.send(End())
                    self._warm_up()

    def _load(self, preload: bytes) -> Loaded | LoadFailed:
        """Run a preload, and say whether ranks can still be forked from this process."""
        self._preload = preload
        try:
            _run_preload(preload)
        except InputError as error:
            return LoadFailed(str(error))
        if self._training.is_likely():
            warming.import_for_training()
        warming.fill_caches()
        self._unsafe = self._safety.objection()
        self._helpers = cleanup.descendants()
        gc.freeze()  # Or each rank's first collection would copy every page that it inherited.
        return Loaded(self._unsafe, len(sys.modules))

    def _warm_up(self) -> None:
        """Prepare for the next world in the ways that earlier ones have shown to be worthwhile."""
        if self._training.was_missed():
            warming.import_for_training()
            gc.freeze()
        if self._forks >= _FORKS_WORTH_HUGE_PAGES and not self._has_huge_pages:
            warming.use_huge_pages()
            self._has_huge_pages = True

    def _start(self, start: RankStart, listener: int | None) -> None:
        """Start one rank: by a fork if that is safe, and otherwise as a new process."""
        if self._unsafe:
            self._ranks[start.rank] = self._spawn(start, listener)
        elif pid := os.fork():
            self._ranks[start.rank] = pid
            self._forks += 1
        else:
            self._launcher.close()
            self._safety.stop_watching()
            _become_rank(start, listener)
        if listener is not None:
            os.close(listener)

    def _spawn(self, start: RankStart, listener: int | None) -> int:
        """Start a rank as a new process, which does its own imports, and return its id."""
        file = start.folder / f"{start.rank}.start"
        file.write_bytes(pickle.dumps((self._setup, self._preload, start, listener)))
        if listener is not None:
            os.set_inheritable(listener, True)
        variables = {**_FIRST_VARIABLES, **start.variables}
        env = {name: value for name, value in variables.items() if value is not None}
        return os.posix_spawn(sys.executable, [*sys.orig_argv[:-2], str(file)], env)

    def _reap(self) -> None:
        """Tell the launcher of each rank that has ended by itself."""
        for rank, pid in list(self._ranks.items()):
            reaped, status = os.waitpid(pid, os.WNOHANG)
            if reaped:
                del self._ranks[rank]
                self._launcher.send(Exited(rank, os.waitstatus_to_exitcode(status)))
                with suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)  # Its children would hold its sockets open.

    def _end(self) -> None:
        """Kill the ranks and all that they have started."""
        # Stopped first, so that none lives to complain of the others' closed connections.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in self._ranks.values():
                os.kill(pid, number)
        while self._ranks:
            pid = self._ranks.popitem()[1]
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        cleanup.kill_descendants(self._helpers)


def _run_preload(preload: bytes) -> None:
    if function := pickle.loads(preload):
        function()


def _become_rank(start: RankStart, listener: int | None) -> NoReturn:
    from ..._rank.main import become_rank

    try:
        become_rank(start, listener)
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # Never back into the template's code.


def _prepare(setup: Setup) -> None:
    """Import torch and all of our code that a rank needs, and install the recorder's idle hooks."""
    sys.path[:] = setup.path
    gc.disable()  # Importing torch makes a great many objects and no garbage.
    from ..._rank import bodies, main, process  # noqa: F401  Once here, not in every rank.
    from ..._record import hooks

    hooks.install()
    process.notice_seeding()
    gc.freeze()
    gc.enable()


def _run_template(descriptor: int, folder: str) -> None:
    """Split into the guard, which is the parent, and the template, which serves the launcher."""
    cleanup.adopt_orphans()
    if os.fork():
        os.close(descriptor)
        cleanup.guard(folder)
    cleanup.adopt_orphans()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(descriptor, False)
    launcher = Connection(descriptor)
    setup: Setup = launcher.recv()
    try:
        _prepare(setup)
    except (ImportError, AttributeError) as error:
        _refuse(launcher, f"nothing was checked: the recorder cannot run on this torch ({error})")
    safety = ForkSafety()
    pickle.loads(setup.host)(lambda: Template(launcher, setup, safety).serve())


def _refuse(launcher: Connection, reason: str) -> NoReturn:
    """Answer every request to load with this error, so that each test reports it."""
    while True:
        if isinstance(launcher.recv(), Load):
            launcher.send(LoadFailed(reason))


def _run_clean_rank(file: Path) -> None:
    """Become the rank that `Template._spawn` has described in a file."""
    setup, preload, start, listener = pickle.loads(file.read_bytes())
    _prepare(setup)

    def serve() -> NoReturn:
        _run_preload(preload)
        _become_rank(start, listener)

    pickle.loads(setup.host)(serve)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        _run_clean_rank(Path(sys.argv[1]))
    else:
        _run_template(int(sys.argv[1]), sys.argv[2])
