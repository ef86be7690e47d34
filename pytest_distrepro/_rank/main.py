"""The life of one rank: join the world, run the body, then stay until every rank is done."""

from __future__ import annotations

import atexit
import os
import pickle
import queue
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .._model.channel import (
    Changed,
    Compared,
    Comparison,
    EventWriter,
    Look,
    Note,
    RankStart,
    stream_path,
)
from .._model.findings import Finding
from .._model.records import Meeting
from .._model.run import Role, Status, ThreadState
from .._record import exceptions, hooks
from .._record.recorder import Recorder
from .._record.stacks import user_stack
from .._record.threads import Watcher
from .._report.trace import Trace, View
from . import environment, nccl, process
from .world import World


class Rank:
    """What a body gets: the world, the trace, and a way to talk to whoever launched it."""

    def __init__(self, start: RankStart) -> None:
        spec = start.spec
        self.start = start
        self.failed = False
        self._events = EventWriter(stream_path(start.folder, start.rank, "events"))
        self.recorder = Recorder(self._events, spec, start.rank)
        self.trace = Trace(self.recorder.records, self._compare)
        on_gpu = spec.backend == "nccl"
        device = torch.device(f"cuda:{start.gpu}" if on_gpu else "cpu")
        self.world = World(start.rank, spec.size, device, spec.backend, start.shared_dir)
        self._comparisons: queue.SimpleQueue[Finding | None] = queue.SimpleQueue()
        self._compared = count(1)
        self._store: dist.TCPStore | None = None

    def note(self, topic: str, content: Any) -> None:
        self._events.send(Note(topic, content))

    def fail(self, error: BaseException, when: str = "call", text: str | None = None) -> None:
        """Report an exception. The first one is the rank's failure."""
        failure = exceptions.failure_of(error, len(self.recorder.records), when, text)
        if self.failed:
            self.note("later failure", failure)
            return
        self.failed = failure.verb == "fail"  # A skip still has its teardown to get through.
        self.recorder.units.report_unused()
        self.note("exception", exceptions.packed(error))
        self._change(failure=failure)

    def _change(self, **fields: Any) -> None:
        self._events.send(Changed(fields))

    def _compare(self, view: View) -> Finding | None:
        if self.world.backend == "fake":
            return None
        name, everyone = f"comparison {next(self._compared)}", tuple(range(self.world.size))
        meeting = Meeting("assert_same_on_all_ranks", name, everyone, user_stack(sys._getframe()))
        with self.recorder.groups.meeting(meeting):
            self._events.send(Compared(list(view(self.recorder.records))))
            return self._comparisons.get()

    def _obey(self) -> None:
        """The monitor thread, which can answer while the others are blocked."""
        watcher = Watcher(self.recorder)
        with stream_path(self.start.folder, self.start.rank, "commands").open("rb") as commands:
            while commands.peek(1):
                match pickle.load(commands):
                    case Comparison(finding):
                        self._comparisons.put(finding)
                    case Look(last):
                        seen = watcher.look()
                        if last and self._waits_outside_the_model(seen.threads[0]):
                            self.recorder.units.report_unused()
                        if last:
                            self._collect_evidence()
                        self._events.send(seen)

    def _collect_evidence(self) -> None:
        files = environment.files(self.start)
        unfinished: tuple[int, ...] = ()
        if self.world.backend == "nccl":
            unfinished, dump = nccl.inspect(self.recorder)
            files = {**files, **dump}
        described = environment.describe(self.start)
        self._change(environment=described, files=files, unfinished=unfinished)

    def _waits_outside_the_model(self, thread: ThreadState) -> bool:
        records = (self.recorder.records[index] for index in thread.records)
        return thread.role is Role.WAITING and all(record.phase == "other" for record in records)

    @contextmanager
    def _joined(self, listener: socket.socket | None) -> Iterator[None]:
        spec = self.start.spec
        if spec.backend == "fake":
            from .simulation import simulated_world

            with simulated_world(self.start.rank, spec.size):
                yield
            return
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        if listener:
            # As under torchrun the store is up beforehand, on a port that nobody can race for.
            self._store = dist.TCPStore(
                host, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
        if not spec.init:
            # The test's own timeout for joining must not be spent on our starting its peers.
            store = dist.TCPStore(host, port)
            if store.add("distrepro/started", 1) == spec.size:
                store.set("distrepro/go", "")
            store.wait(["distrepro/go"])
            del store
        on_gpu = spec.backend == "nccl"
        if on_gpu:
            nccl.prepare(spec)
        if spec.init:
            self.recorder.groups.launcher_is_calling = True
            if on_gpu:
                torch.cuda.set_device(self.world.device)
                dist.init_process_group("cpu:gloo,cuda:nccl", device_id=self.world.device)
            else:
                dist.init_process_group("gloo")
            self.recorder.groups.launcher_is_calling = False
        yield
        if on_gpu and torch.cuda.is_initialized() and not self.failed:
            torch.cuda.synchronize()  # An enqueued collective is not yet a finished one.

    def run(self, listener: socket.socket | None) -> NoReturn:
        process.report_sudden_exits(self._events)
        hooks.attach(self.recorder)
        threading.Thread(target=self._obey, name="distrepro monitor", daemon=True).start()
        when = "start-up"
        try:
            body = pickle.loads(self.start.body)
            with self._joined(listener):
                process.reseed(self.start)
                self._change(status=Status.RUNNING, environment=environment.describe(self.start))
                when = "call"
                body(self)
        except BaseException as error:
            self.fail(error, when)
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        self.recorder.units.report_unused()
        self._collect_evidence()
        self._change(status=Status.FINISHED, unwaited=self.recorder.waiting.never_waited())
        while True:  # Leaving would close its connections, and give slower peers a false error.
            threading.Event().wait()


def become_rank(start: RankStart, listener: socket.socket | None) -> NoReturn:
    process.take_over(start)
    Rank(start).run(listener)
