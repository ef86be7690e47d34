"""Runs jobs on fresh worlds, one after another."""

from __future__ import annotations

import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Self

import cloudpickle

from .._model.run import RankLog, Run
from .._model.spec import WorldSpec
from .intake import Echo, Intake
from .leases import cores_for
from .messages import Host, Job, plain_host
from .node import LocalNode, Node, torchrun_variables
from .outcome import Outcome
from .supervisor import Supervisor, TimeLimit
from .templates import Templates

_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


def print_labelled(rank: int, stream: str, line: str) -> None:
    print(f"[rank {rank}] {line}", file=getattr(sys, stream), flush=True)


def _print_notice(text: str) -> None:
    print(f"distrepro: {text}", file=sys.stderr)


class Launcher:
    def __init__(
        self,
        host: Host = plain_host,
        cwd: Path | None = None,
        say: Callable[[str], None] = _print_notice,
        core_locks: Path | None = None,
    ) -> None:
        """Launchers that are given the same `core_locks` folder take turns on the cores."""
        self._folder = Path(tempfile.mkdtemp(prefix="distrepro-"))
        self._templates = Templates(host, self._folder, cwd or Path.cwd(), say)
        self._core_locks = core_locks

    def warm_up(self) -> None:
        """Start importing torch in the background."""
        self._templates.started({})

    def run(
        self,
        spec: WorldSpec,
        job: Job,
        echo: Echo = print_labelled,
        time_limit: TimeLimit | None = None,
    ) -> Outcome:
        """`spec.backend` is one that can run here."""
        real_ranks = 1 if spec.backend == "fake" else spec.size
        logs = [RankLog(rank) for rank in range(real_ranks)]
        run = Run(
            logs,
            backend=spec.backend,
            size=spec.size,
            timeout=spec.timeout,
            seed=spec.seed,
            unchecked=spec.unchecked,
        )
        intake = Intake(run, echo)
        with self._world(spec, job, real_ranks) as node:
            started = time.monotonic()
            try:
                findings = Supervisor(node, intake, time_limit).watch()
            finally:
                last_words = node.end()
                intake.take([each for each in last_words if each.stream in ("stdout", "stderr")])
                intake.flush()
        return Outcome(spec, run, findings, intake.notes, time.monotonic() - started)

    @contextmanager
    def _world(self, spec: WorldSpec, job: Job, real_ranks: int) -> Iterator[Node]:
        body = cloudpickle.dumps(job.body)
        templates = self._templates.ready(spec.env, job.preload)
        cores = cores_for(real_ranks, self._core_locks) if self._core_locks else nullcontext()
        with cores, tempfile.TemporaryDirectory(dir=self._folder) as name:
            folder = Path(name)
            shared_dir = job.shared_dir or folder / "shared"
            shared_dir.mkdir(exist_ok=True)
            node = LocalNode(templates, folder)
            try:
                with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
                    address = listener.getsockname()
                    variables = torchrun_variables(range(real_ranks), spec.size, address)
                    for own in variables.values():
                        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                            own[variable] = spec.env.get(variable, _LOOPBACK)
                    simulated = spec.backend == "fake"
                    node.start(spec, body, shared_dir, variables, None if simulated else listener)
                yield node
            except BaseException:
                self._templates.discard(templates)  # It may be in the middle of anything.
                raise

    def close(self) -> None:
        self._templates.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
