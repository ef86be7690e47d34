"""The launcher's side of its template processes: starting, reusing and ending them."""

from __future__ import annotations

import logging
import os
import random
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

from ..._model.errors import InputError
from ..._model.spec import RANK_VARIABLES, TRIAL_VARIABLE
from ..._virtual import CARDS_VARIABLE, MEMORY_VARIABLE
from .messages import Host, Load, LoadFailed, Preload, Setup

_log = logging.getLogger(__name__)

_LONGEST_LOAD = 900  # Seconds. Imports from a cluster's cold file system can take minutes.
_MOST_SETS = 3  # Of templates with different variables. Each set holds about 600 MB.
# Read as a process starts or torch is imported, so that changing one needs a new template.
_READ_EARLY = ("LD_", "PYTHON", "PYTORCH_", "TORCH", "OMP_", "MKL_", "OPENBLAS_", "MALLOC_")
# Read as a group is made or CUDA starts, which is after the fork.
_READ_LATE = (
    "NCCL_",
    "GLOO_",
    "TORCH_NCCL_",
    "CUDA_VISIBLE_DEVICES",
    CARDS_VARIABLE,
    MEMORY_VARIABLE,
)
_DEFAULTS = {
    "OMP_NUM_THREADS": "1",  # As torchrun does. A fork after a parallel op would hang.
    "OPENBLAS_NUM_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Or `cuda.is_available()` would initialise CUDA.
    "THP_MEM_ALLOC_ENABLE": "1",  # Huge pages for large tensors: filling them is mostly faults.
    "PYTHONUNBUFFERED": "1",  # Buffered output would die with a killed rank.
}


class TemplateProcess:
    """One template, with its guard and the connection to it."""

    def __init__(self, setup: Setup, variables: dict[str, str], folder: Path, cwd: Path) -> None:
        self.variables = variables
        ours, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        flags = ["-P"]
        if sys.dont_write_bytecode:
            flags.append("-B")
        if sys.flags.optimize:
            flags.append("-O" if sys.flags.optimize == 1 else "-OO")
        module = f"{__package__}.server"
        with theirs:
            self._guard = subprocess.Popen(
                [sys.executable, *flags, "-m", module, str(theirs.fileno()), str(folder)],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                cwd=cwd,
                env=variables,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Out of reach of signals meant for pytest.
            )
        _log.debug("started a template under process %d", self._guard.pid)
        self.connection = Connection(ours.detach())
        self.connection.send(setup)

    def send(self, message: object) -> None:
        with suppress(OSError):  # If it has died, the next `receive` says how.
            self.connection.send(message)

    def receive(self, patience: float = _LONGEST_LOAD) -> Any:
        """Return the next message, or raise an `InputError` with the template's last output."""
        try:
            if self.connection.poll(patience):
                return self.connection.recv()
            problem = f"did not answer in {patience:g} s"
        except (EOFError, OSError):
            problem = "died"
        self._output.seek(0)
        output = self._output.read()[-4000:].decode(errors="replace").strip()
        raise InputError(f"the process that starts the ranks {problem}. Its output:\n{output}")

    def dismiss(self) -> None:
        """Tell the guard to kill the template and all below it. `join` waits for that."""
        assert self._guard.stdin is not None
        with suppress(OSError), self._guard.stdin as lifeline:
            lifeline.write(b".")

    def join(self) -> None:
        self._guard.wait()
        _log.debug("ended the template under process %d", self._guard.pid)
        self.connection.close()
        self._output.close()


def hash_seeds(variables: Mapping[str, str]) -> list[str]:
    """Return the `PYTHONHASHSEED` of each template in a set.

    The seeds are fixed, so that a failure which depends on set order comes back in the next run.
    A trial draws its own pair, which is the same whenever that trial is run.
    """
    trial = variables.get(TRIAL_VARIABLE)
    chosen = variables.get("PYTHONHASHSEED", "random")
    if chosen != "random":  # The user's own cure for set order. Two templates differ in addresses.
        return [chosen, chosen] if trial else [chosen]
    if trial:
        return [str(seed) for seed in random.Random(trial).sample(range(1, 2**32), 2)]
    return ["1", "2"]


class TemplateSet:
    """The templates of one world: one for even ranks and one for odd.

    They have different hash seeds, so that sets iterate in different orders, as they do under
    torchrun.
    """

    def __init__(self, setup: Setup, variables: dict[str, str], folder: Path, cwd: Path) -> None:
        self.processes = [
            TemplateProcess(setup, {**variables, "PYTHONHASHSEED": seed}, folder, cwd)
            for seed in hash_seeds(variables)
        ]
        self.variables = variables
        self.loaded: list[Preload | None] = []
        self.unsafe: str | None = None
        self.modules = 0

    def for_rank(self, rank: int) -> TemplateProcess:
        return self.processes[rank % len(self.processes)]

    def load(self, preload: Preload | None) -> None:
        """Have every template run a preload, unless they already have."""
        if preload in self.loaded:
            return
        for process in self.processes:
            process.send(Load(cloudpickle.dumps(preload)))
        answers = [process.receive() for process in self.processes]
        for answer in answers:
            if isinstance(answer, LoadFailed):
                raise InputError(answer.message)
            self.unsafe = self.unsafe or answer.unsafe
            self.modules = answer.modules
        self.loaded.append(preload)
        _log.debug("the templates have loaded %s", preload or "torch")

    def close(self) -> None:
        for process in self.processes:
            process.dismiss()
        for process in self.processes:
            process.join()


class Templates:
    """A launcher's sets of templates.

    Some variables are read as a process starts or as it imports. Worlds that differ in such a
    variable need different sets, of which the most recently used are kept.
    """

    def __init__(self, host: Host, folder: Path, cwd: Path, say: Callable[[str], None]) -> None:
        self._setup = Setup(list(sys.path), cloudpickle.dumps(host))
        self._folder, self._cwd, self._say = folder, cwd, say
        self._sets: dict[frozenset[tuple[str, str]], TemplateSet] = {}  # The latest used is last.
        self._said: set[str] = set()

    def started(self, env: Mapping[str, str]) -> TemplateSet:
        """Return the set for ranks with these extra variables. It may still be importing torch."""
        variables = rank_variables(env)
        # The test's own variables may be read on import by anything, so they count as early.
        early = {name for name in variables if name.startswith(_READ_EARLY)} | env.keys()
        early -= {name for name in early if name.startswith(_READ_LATE)}
        key = frozenset((name, variables[name]) for name in early)
        templates = self._sets.pop(key, None)
        if templates is None:
            if len(self._sets) == _MOST_SETS:
                least_recent = next(iter(self._sets.values()))
                self.discard(least_recent)
            templates = TemplateSet(self._setup, variables, self._folder, self._cwd)
        self._sets[key] = templates
        return templates

    def ready(self, env: Mapping[str, str], preload: Preload | None) -> TemplateSet:
        """Return the set for ranks with these extra variables, once it has run the preload."""
        templates = self.started(env)
        if templates.unsafe and templates.loaded[-1] != preload:
            self.discard(templates)  # One module's threads need not slow down the next's tests.
            templates = self.started(env)
        try:
            templates.load(preload)
        except BaseException:
            self.discard(templates)
            raise
        if templates.unsafe and templates.unsafe not in self._said:
            self._said.add(templates.unsafe)
            self._say(f"ranks start as clean processes, which is slower: {templates.unsafe}")
        return templates

    def discard(self, templates: TemplateSet) -> None:
        """End a set's processes, unless it has been discarded already."""
        for key, other in list(self._sets.items()):
            if other is templates:
                self._sets.pop(key).close()

    def close(self) -> None:
        while self._sets:
            self._sets.popitem()[1].close()


def rank_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that all ranks of a world start with.

    Those are this process's own, less any from a torchrun that started it, plus the test's `env`.
    """
    variables = dict(_DEFAULTS)
    for name, value in os.environ.items():
        if name not in RANK_VARIABLES and not name.startswith(("TORCHELASTIC_", "MASTER_")):
            variables[name] = value
    return variables | dict(env)
