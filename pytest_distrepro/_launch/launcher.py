"""Runs jobs on fresh worlds, one after another."""

from __future__ import annotations

import logging
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from .._model.errors import InputError
from .._model.run import RankLog, Run
from .._model.spec import DEFAULT_TIMEOUT, TimeLimit, WorldSpec
from .._watch.builder import Echo, RunBuilder
from .._watch.supervisor import Supervisor
from .cluster.nodes import Cluster, follow, lead
from .cluster.rendezvous import find_seat
from .cluster.world import ClusterWorld
from .forkserver.messages import Host, Job, plain_host
from .machine import Machine
from .outcome import Outcome

_log = logging.getLogger(__name__)

_BAD_INPUT = 2  # A command's exit status.


def print_labelled(rank: int, stream: str, line: str) -> None:
    print(f"[rank {rank}] {line}", file=getattr(sys, stream), flush=True)


def print_notice(text: str) -> None:
    print(f"distrepro: {text}", file=sys.stderr)


class Launcher:
    def __init__(
        self,
        host: Host = plain_host,
        cwd: Path | None = None,
        say: Callable[[str], None] = print_notice,
        core_locks: Path | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        """Launchers that are given the same `core_locks` folder take turns on the cores."""
        cwd = cwd or Path.cwd()
        self._machine = Machine(host, cwd, say, core_locks)
        self._cluster = cluster or Cluster(cwd)

    def warm_up(self, spec: WorldSpec | None = None) -> None:
        """Start importing torch in the background, for worlds like this one."""
        self._machine.warm_up(spec)

    def run(
        self,
        spec: WorldSpec,
        job: Job,
        echo: Echo = print_labelled,
        time_limit: TimeLimit | None = None,
    ) -> Outcome:
        """`spec.backend` is one that can run here."""
        _log.debug("starting %d ranks on %s, with seed %d", spec.size, spec.backend, spec.seed)
        world = ClusterWorld(self._machine, self._cluster, spec)
        run = Run(
            [RankLog(rank, host=host) for rank, host in enumerate(world.hosts)],
            backend=spec.backend,
            size=spec.size,
            timeout=spec.timeout,
            seed=spec.seed,
            unchecked=spec.unchecked,
            strict=spec.strict,
            virtual=spec.virtual,
        )
        builder = RunBuilder(run, echo)
        try:
            world.start(job)
            started = time.monotonic()
            findings = Supervisor(world, builder, time_limit).watch()
            _log.debug("ending the world (%s), with %d findings", run.ending, len(findings))
            last_words = world.end()
            builder.take([each for each in last_words if each.stream in ("stdout", "stderr")])
        except BaseException as error:
            _log.debug("abandoning the world after %r", error)
            world.abandon()
            raise
        finally:
            builder.flush()
        return Outcome(spec, run, findings, builder.notes, time.monotonic() - started)

    def close(self) -> None:
        self._machine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def launch(work: Callable[[Launcher], int], *, multinode: bool = False) -> int:
    """A command's exit status. Of several nodes, the first does the work on all their ranks."""
    root = Path.cwd()
    seat = find_seat(os.environ) if multinode else None
    if seat and seat.node:
        status, why = follow(seat, root, DEFAULT_TIMEOUT, Machine(plain_host, root, print_notice))
        print_notice(f"node {seat.node}: {why}")
        return status
    cluster = lead(seat, root, DEFAULT_TIMEOUT, _BAD_INPUT) if seat else Cluster(root)
    status = 1
    try:
        with Launcher(cluster=cluster) as launcher:
            status = work(launcher)
    except (InputError, OSError):
        status = _BAD_INPUT
        raise
    finally:
        cluster.finish(status)
    return status
