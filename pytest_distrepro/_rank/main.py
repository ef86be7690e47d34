"""The life of one rank: join the world, run the body, then stay until every rank is done."""

from __future__ import annotations

import os
import pickle
import queue
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .._model.channel import (
    LEFTOVERS,
    MONITOR_THREAD,
    Again,
    Asserted,
    AssertionSkipped,
    ChildrenUnrecorded,
    Compared,
    EventWriter,
    Failed,
    Identity,
    Note,
    RankStart,
    RecordingStopped,
    Release,
    ReplicaCheck,
    StateRequest,
    stream_path,
)
from .._model.findings import Finding, Kind
from .._model.records import Collective, Meeting
from .._model.verdicts import error_for
from .._record import exceptions, hooks, stack_dumps
from .._record.environment import Hints
from .._record.gpu import virtual_cards
from .._record.guard import GiveUp, guarding
from .._record.looking.monitor import Monitor
from .._record.recorder import Recorder
from .._record.stacks import user_stack
from .._report.trace import Trace, View
from .._report.wording import verdict_on_trace
from .._virtual import races
from . import exiting, joining, process, reuse
from .children import Children
from .interventions.faults import Injector
from .replicated import members_of, values_in
from .world import World


class Rank:
    """One rank of one world. A body, which is the function that a rank runs, is called with it.

    It connects three things: the recorder in this process, the `World` and `Trace` that a test
    sees, and the supervisor, to which it sends events and from which it takes commands. A reused
    process makes a new `Rank` for each world.
    """

    def __init__(self, start: RankStart, baseline: reuse.Baseline | None) -> None:
        """Only a rank that may be reused has a `baseline`."""
        spec = start.spec
        self.start = start
        self.failed = False
        self.can_skip = True  # A script cannot skip, so any exception fails it.
        self._pid = os.getpid()
        self._backend = spec.semantics
        self._children = Children(start.folder / f"{start.rank}.children")
        events = stream_path(start.folder, start.rank, "events")
        self._events = process.RankEvents(events, self._children)
        self._records: list[Collective] = []
        self.recorder = _recorder_for(start, self._events, self._records, self._give_up)
        stdout = stream_path(start.folder, start.rank, "stdout")
        hints = Hints(self._backend, start.gpu, spec.env, start.folder, stdout)
        self._monitor = Monitor(self.recorder, hints)
        self.trace = Trace(self._records, self._compare)
        device = torch.device(self._backend.device)
        if self._backend.on_gpu:
            device = torch.device(device.type, start.gpu)
        self.world = World(
            start.rank, spec.size, device, spec.backend, start.shared_dir, self._assert_replicated
        )
        self._comparisons: queue.SimpleQueue[Finding | None] = queue.SimpleQueue()
        self._compared = count(1)
        self._baseline = baseline
        self._again: Again | None = None
        self.store: dist.TCPStore | None = None  # Only rank 0 has it.
        self._asserted: Counter[tuple[int, ...]] = Counter()  # Assertions, by their members.

    @property
    def is_forked_child(self) -> bool:
        """Return whether this is a process that the program has forked, and not the rank itself."""
        return os.getpid() != self._pid

    def note(self, topic: str, content: Any) -> None:
        """Send something to whoever launched the world, who finds it with `Outcome.noted`."""
        self._events.send(Note(topic, content))

    def _give_up(self, problem: str) -> None:
        """Let the program go on unrecorded. The test can no longer pass."""
        hooks.detach()
        self._events.send(RecordingStopped(problem))

    def fail(self, error: BaseException, when: str = "call", text: str | None = None) -> None:
        """Report an exception. The first one is the rank's failure, and later ones are only noted.

        `when` is the phase in which it was raised, and `text` is pytest's rendering of the
        traceback.
        """
        if self.is_forked_child:
            exiting.end_forked_child(error)
        issued = len(self._records)
        failure = exceptions.failure_of(error, issued, when, text, can_skip=self.can_skip)
        if failure.is_peer_failure:
            self.recorder.report_earlier(error)
        if self.failed:
            self.note("later failure", (failure, exceptions.packed(error)))
            return
        self.failed = failure.verb == "fail"  # A skip still has its teardown to get through.
        with guarding(self._give_up):
            self.recorder.units.report_unused()
        self.note("exception", exceptions.packed(error))
        self._events.send(Failed(failure))

    def _compare(self, view: View) -> Finding | None:
        """Carry out `assert_same_on_all_ranks`, and return the difference if there is one.

        The supervisor compares the ranks' records, so that the assertion adds no collective.
        """
        if self._backend.simulated:
            return None
        name = f"comparison {next(self._compared)}"
        everyone = tuple(range(self.world.size))
        meeting = Meeting("assert_same_on_all_ranks", name, everyone, user_stack(sys._getframe()))
        with self.recorder.groups.meeting(meeting):
            self._events.send(Compared(list(view(self._records))))
            return self._comparisons.get()

    def _assert_replicated(self, value: object, group: object) -> None:
        """Carry out `assert_replicated`. The supervisor compares the members' digests."""
        __tracebackhide__ = True
        members = members_of(group, self.world.size)
        if self._backend.simulated or self.world.rank not in members:
            return
        if self.start.spec.weightless:
            self._events.send(AssertionSkipped(user_stack(sys._getframe())))
            return
        values = list(values_in(value))
        self._asserted[members] += 1
        name = f"replicas {self._asserted[members]} of {members}"
        meeting = Meeting("assert_replicated", name, members, user_stack(sys._getframe()))
        with self.recorder.groups.meeting(meeting):
            self._events.send(Asserted(meeting, values))
            finding = self._comparisons.get()
        if finding:
            raise error_for(verdict_on_trace(finding))

    def _answer_commands(self) -> None:
        """Answer the supervisor until it hands this process on to another world.

        This runs on a thread of its own, which can answer while the program's threads are blocked.
        """
        stack_dumps.offer()
        with stream_path(self.start.folder, self.start.rank, "commands").open("rb") as commands:
            while commands.peek(1):
                match pickle.load(commands):
                    case ReplicaCheck(finding):
                        self._comparisons.put(finding)
                    case StateRequest() as request:
                        self._monitor.look(request)
                    case Release(groups):
                        with guarding(self._give_up):
                            self.recorder.groups.release(groups)
                    case Again() as again:
                        self._again = again
                        return

    @contextmanager
    def _joined(self, listener: int | None, keeps_group: bool) -> Iterator[None]:
        """Join the world for the length of the block, and at its end wait for the GPU."""
        if self._backend.simulated:
            from .._torch_private.simulation import simulated_world

            with simulated_world(self.world.rank, self.world.size):
                yield
            return
        if listener is not None:
            self.store = joining.serve_store(listener)
        self.recorder.groups.launcher_is_calling = True
        if keeps_group:
            self.recorder.groups.adopt_default()
        else:
            joining.join(self.start.spec, self.world.device)
        self.recorder.groups.launcher_is_calling = False
        if self._baseline:
            self._baseline.note_joined()
        yield
        self.wait_for_device()

    def wait_for_device(self) -> None:
        """Wait for the calls that NCCL has queued, which may yet hang although the body is over."""
        if self.failed or self.is_forked_child:
            return
        if self._backend.host_runs_ahead and torch.cuda.is_initialized():
            streams = self.recorder.streams
            with streams.own_syncs():
                for card in sorted(streams.cards() | {torch.cuda.current_device()}):
                    torch.cuda.synchronize(card)  # An enqueued call is not yet a finished one.

    def run(self, listener: int | None, keeps_group: bool = False) -> Again:
        """Join the world, run the body and report the end.

        This returns only if the process is handed on to another world, with the command that says
        so. Otherwise the rank waits to be killed.
        """
        process.report_sudden_exits(self.recorder)
        self._children.watch()
        hooks.attach(self.recorder)
        if self.start.spec.virtual and Kind.STREAM_RACE not in self.start.spec.unchecked:
            races.watch(self._events)
        answering = threading.Thread(target=self._answer_commands, name=MONITOR_THREAD, daemon=True)
        answering.start()
        when, leftovers = "start-up", None
        try:
            body = pickle.loads(self.start.body)
            with self._joined(listener, keeps_group):
                process.reseed(self.start)
                self._monitor.report_start()
                when = "call"
                threads = threading.enumerate()
                body(self)
                if self._baseline and not self.failed:
                    leftovers = self._baseline.leftovers(self.recorder)
                if not self.failed:  # A thread that outlives the test may yet communicate.
                    exiting.join_threads(spared=threads)
        except BaseException as error:
            self.fail(error, when)
        if self.is_forked_child:
            exiting.end_forked_child(None)
        if leftovers:
            self.note(LEFTOVERS, leftovers)
        if leftovers is None or leftovers.obstacle:
            exiting.run_handlers()
            self.finish()
        self._report_end()
        answering.join()
        assert self._again is not None
        return self._again

    def _report_end(self) -> None:
        if self._children.have_made_groups():
            self._events.send(ChildrenUnrecorded())
        self._monitor.report_end()

    def close(self) -> None:
        """Stop reporting to this world's supervisor."""
        races.stop()
        virtual_cards.forget_peak()
        self._events.close()

    def finish(self) -> NoReturn:
        """Report the end, and wait to be killed once every rank is done."""
        self._report_end()
        while True:  # Leaving would close its connections, and give slower peers a false error.
            threading.Event().wait()


def _recorder_for(
    start: RankStart, events: EventWriter, records: list[Collective], give_up: GiveUp
) -> Recorder:
    spec = start.spec
    identity = Identity(start.rank, spec.size)
    recorder = Recorder(events, records, give_up, start.cuda_log_folder, identity)
    recorder.resources.launchers_port = int(os.environ["MASTER_PORT"])
    recorder.expects_absence = Kind.MISSING_RANK in spec.unchecked
    recorder.simulated = spec.semantics.simulated
    needing_digests = {Kind.REPLICA_DIVERGENCE, Kind.NO_TRAINING, Kind.NOT_FINITE}
    if recorder.simulated or needing_digests <= spec.unchecked:
        recorder.models.enabled = False
    if (injector := Injector(events, spec, start.rank)).is_active:
        recorder.interventions.append(injector)
    return recorder


def become_rank(start: RankStart, listener: int | None) -> NoReturn:
    """Turn this new process into a rank, and run worlds in it until it is killed.

    `listener` is the socket on which rank 0 serves the store.
    """
    process.take_over(start)
    baseline = reuse.Baseline() if start.reusable else None
    rank = Rank(start, baseline)
    again = rank.run(listener)
    store = rank.store
    while True:
        assert baseline is not None
        baseline = reuse.hand_over(again, baseline, store)
        rank.close()
        rank = Rank(again.start, baseline)
        again = rank.run(None, keeps_group=not again.rejoin)
