"""Runs jobs on worlds, one after another."""

from __future__ import annotations

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from .._model.errors import InputError
from .._model.run import RankLog, Run
from .._model.spec import DEFAULT_TIMEOUT, TimeLimit, WorldSpec
from .._supervise.builder import Echo, RunBuilder
from .._supervise.supervisor import Pace, Supervisor
from . import reuse
from .cluster.nodes import Cluster, follow, lead
from .cluster.rendezvous import find_seat
from .cluster.world import ClusterWorld
from .forkserver.messages import Host, Job, plain_host
from .machine import Machine
from .outcome import Outcome
from .reuse import SpareRanks

_log = logging.getLogger(__name__)

_BAD_INPUT = 2  # A command's exit status.
_LONGEST_HANDOVER = 30  # Seconds, for reused ranks to leave their groups and join anew.


def print_labelled(rank: int, stream: str, line: str) -> None:
    """Print a line of a rank's output, with the rank in front."""
    print(f"[rank {rank}] {line}", file=getattr(sys, stream), flush=True)


def print_notice(text: str) -> None:
    print(f"distrepro: {text}", file=sys.stderr)


class Launcher:
    """Runs a job on a world of ranks, and returns what came of it.

    It is meant to serve many worlds, because it keeps the templates that make each further one
    cheap. Closing it ends every process that it has started.
    """

    def __init__(
        self,
        host: Host = plain_host,
        cwd: Path | None = None,
        say: Callable[[str], None] = print_notice,
        core_locks: Path | None = None,
        cluster: Cluster | None = None,
        reuse: bool = False,
    ) -> None:
        """`host` prepares each template, and `say` is given notices for the user.

        Launchers that are given the same `core_locks` folder take turns on the cores. With `reuse`,
        a world that passes hands its ranks on to the next. Otherwise each world gets fresh ones.
        """
        cwd = cwd or Path.cwd()
        self._machine = Machine(host, cwd, say, core_locks)
        self._cluster = cluster or Cluster(cwd)
        self._say = say
        self._reuse = reuse
        self._idle: SpareRanks | None = None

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
        """Run a job to its verdict. The spec must have been through `devices.choose`.

        `echo` is given each line of the ranks' output as it comes.
        """
        idle, self._idle = self._idle, None
        if idle:
            with _abandoned_on_error(idle.world):
                builder = _builder_for(spec, idle.world, echo, reused=True)
                if idle.suit(spec) and _resumed(idle, spec, job, builder):
                    return self._watch(idle.world, spec, job, builder, time_limit)
                idle.world.end()
        _log.debug("starting %d ranks on %s, with seed %d", spec.size, spec.backend, spec.seed)
        world = ClusterWorld(self._machine, self._cluster, spec)
        with _abandoned_on_error(world):
            is_single_use = spec.semantics.simulated or spec.scratch
            world.start(job, reusable=self._reuse and not is_single_use)
            return self._watch(world, spec, job, _builder_for(spec, world, echo), time_limit)

    def _watch(
        self,
        world: ClusterWorld,
        spec: WorldSpec,
        job: Job,
        builder: RunBuilder,
        time_limit: TimeLimit | None,
    ) -> Outcome:
        """Supervise a world that has started, and then end its ranks or keep them for reuse."""
        started = time.monotonic()
        run = builder.run
        try:
            pace = Pace(longest_gap=Pace().longest_gap * _crowding(spec))
            supervisor = Supervisor(
                world, builder, time_limit, pace, may_outlive_world=job.may_outlive_world
            )
            findings = supervisor.watch()
            _log.debug("the world is over (%s), with %d findings", run.ending, len(findings))
            outcome = Outcome(spec, run, findings, builder.notes, time.monotonic() - started)
            if self._can_hand_on(outcome, builder):
                final_output = world.pause()
                self._idle = SpareRanks(world, spec, job.preload, reuse.group_is_intact(outcome))
            else:
                final_output = world.end()
            builder.take([each for each in final_output if each.stream in ("stdout", "stderr")])
        finally:
            builder.flush()
        return replace(outcome, seconds=time.monotonic() - started)

    def _can_hand_on(self, outcome: Outcome, builder: RunBuilder) -> bool:
        """Return whether the ranks may serve another world. If the test spoiled them, say so."""
        leftovers = reuse.leftovers_of(outcome)
        if len(leftovers) < outcome.spec.size or not reuse.passed_cleanly(outcome, builder.ledger):
            return False
        for each in leftovers:
            if each.obstacle:
                self._say(f"ranks were not reused after a test that {each.obstacle}")
                return False
        return True

    def retire(self) -> None:
        """End the ranks that wait for another world, if any do."""
        idle, self._idle = self._idle, None
        if idle:
            # A lost node is no fault of the test at hand. The next world reports it.
            with suppress(InputError), _abandoned_on_error(idle.world):
                idle.world.end()

    def release_gpus(self) -> None:
        """End any spare ranks that hold real GPUs, so that others can have the cards."""
        if self._idle and self._idle.spec.semantics.on_gpu and not self._idle.spec.virtual:
            self.retire()

    def close(self) -> None:
        self._idle = None
        self._machine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def _abandoned_on_error(world: ClusterWorld) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        _log.debug("abandoning the world after %r", error)
        world.abandon()
        raise


def _crowding(spec: WorldSpec) -> float:
    """Return how many times as long a weightless world's Python takes, as its ranks share cores.

    Such a world has the ranks of a whole cluster, and each does all that it would do there.
    """
    if not spec.weightless:
        return 1
    return max(1, spec.size / len(os.sched_getaffinity(0)))


def _builder_for(
    spec: WorldSpec, world: ClusterWorld, echo: Echo, reused: bool = False
) -> RunBuilder:
    timeout = spec.timeout
    if timeout == DEFAULT_TIMEOUT:
        timeout *= _crowding(spec)
    run = Run(
        [RankLog(rank, host=host) for rank, host in enumerate(world.hosts)],
        backend=spec.backend,
        size=spec.size,
        timeout=timeout,
        seed=spec.seed,
        unchecked=spec.unchecked,
        virtual=spec.virtual,
        weightless=spec.weightless,
        reused=reused,
        strict=spec.strict,
        gloo_by_default=spec.gloo_by_default,
    )
    return RunBuilder(run, echo)


def _resumed(idle: SpareRanks, spec: WorldSpec, job: Job, builder: RunBuilder) -> bool:
    """Start a job on spare ranks, and return whether they have taken it up.

    Trouble on the way there is no fault of the test, which then gets fresh ranks.
    """
    world, logs = idle.world, builder.run.ranks
    if not world.can_resume(spec, job):
        return False
    rejoin = not idle.keep_group_for(spec, job.preload)
    _log.debug("reusing %d ranks, with seed %d (new groups: %s)", spec.size, spec.seed, rejoin)
    world.resume(job, rejoin)
    give_up = time.monotonic() + _LONGEST_HANDOVER
    # A rank reports its environment once it has joined, and joining takes every rank.
    while rejoin and not any(log.environment for log in logs):
        if any(log.failure or log.over for log in logs) or time.monotonic() > give_up:
            _log.debug("the handover failed, so the world gets fresh ranks")
            return False
        builder.take(world.poll())
    return True


def launch(work: Callable[[Launcher], int], *, multinode: bool = False) -> int:
    """Call `work` with a launcher, and return its result as a command's exit status.

    In a job of several nodes, only node 0 does the work. The others start ranks for it.
    """
    root = Path.cwd()
    seat = find_seat(os.environ) if multinode else None
    if seat and seat.node:
        status, why = follow(seat, root, DEFAULT_TIMEOUT, Machine(plain_host, root, print_notice))
        print_notice(f"node {seat.node}: {why}")
        return status
    cluster = lead(seat, root, DEFAULT_TIMEOUT, _BAD_INPUT) if seat else Cluster(root)
    status = 1  # The other nodes exit with this if `work` raises anything unexpected.
    try:
        with Launcher(cluster=cluster) as launcher:
            status = work(launcher)
    except (InputError, OSError):
        status = _BAD_INPUT
        raise
    finally:
        cluster.finish(status)
    return status
