"""Real watchers and a real folder, with scripted ranks and a clock that only the test moves."""

import pickle

from pytest_distrepro._attach import spool
from pytest_distrepro._model.channel import (
    Destroyed,
    Finished,
    Identity,
    Note,
    Started,
    StateReply,
    Unrepeated,
    framed,
)
from pytest_distrepro._model.records import Collective, Frame, Group, Meeting
from pytest_distrepro._model.replicas import THE_END, Moment, ReplicaSet, Snapshot, Standing
from pytest_distrepro._model.run import Role, ThreadState
from pytest_distrepro._report.wording import evidence_notes, explain
from pytest_distrepro._supervise.clock import Clock
from pytest_distrepro._watch.messages import UNEXPLAINED, Gone, Output
from pytest_distrepro._watch.monitor import WatchSettings
from pytest_distrepro._watch.node import CommandLink, Node
from pytest_distrepro._watch.reading import read_watch_folder

STACK = (Frame("train.py", 7, "train", "step()"),)
TIMEOUT = 30


class Job(Clock):
    """Whenever someone sleeps, time passes and every other living watcher gets a turn."""

    def __init__(self, folder, **settings):
        self.folder = folder
        self.settings = WatchSettings(TIMEOUT, keep=True, **settings)
        self.watchers = []
        self._time = 1000.0
        self._busy = set()

    def now(self):
        return self._time

    def sleep(self, seconds, unless=None):
        self._time += seconds
        if len(self._busy) < 2:
            self._give_turns()

    def _give_turns(self):
        for watcher in self.watchers:
            if watcher not in self._busy and not watcher.node.is_dismissed:
                self._busy.add(watcher)
                watcher.node.turn()
                self._busy.remove(watcher)

    def wait(self, seconds):
        end = self._time + seconds
        while self._time < end:
            self.sleep(0.01)

    def add_watcher(self):
        self.watchers.append(watcher := Watcher(self))
        self.wait(0.5)
        return watcher

    def kill(self, watcher):
        self.watchers.remove(watcher)

    def explain(self):
        """Return the verdicts on the last world, and the notes on its evidence."""
        _, run = read_watch_folder(self.folder, self)[-1]
        return explain(run), " ".join(evidence_notes(run))


class Watcher:
    """It stands in for the spool of its own node."""

    def __init__(self, job):
        self.ranks, self.messages, self.lines = [], [], []
        self.link = CommandLink(self.lines.append, lambda pid: None)
        self.node = Node(job.folder, self, self.link, job.settings, job)

    @property
    def said(self):
        return "\n".join(self.lines)

    @property
    def stops(self):
        return self.link.stop_for is not None

    @property
    def kinds(self):
        return [finding["kind"] for finding in self.link.findings]

    def start(self, ranks, size=None):
        return [Rank(self, rank, size or len(ranks)) for rank in ranks]

    def collect(self):
        messages, self.messages = self.messages, []
        return messages

    def is_alive(self, process):
        return self.ranks[process].is_alive

    def ask_for_state(self, process, request):
        self.ranks[process].answer(request)

    def expect_stacks(self, process):
        return None


class Rank:
    def __init__(self, watcher, rank, size):
        self.rank, self.is_alive = rank, True
        self.on_look = lambda look: None
        self._watcher, self._process = watcher, len(watcher.ranks)
        self._issued = self._collectives = self._steps = 0
        self._thread = ThreadState("main", Role.ACTIVE, STACK)
        watcher.ranks.append(self)
        everyone = tuple(range(size))
        self.send(
            Note(spool.RENDEZVOUS, spool.Rendezvous("port 29500")),
            Started({}),
            Identity(rank, size),
            Meeting("init_process_group", "default", everyone),
            Group("default", everyone),
            Note(spool.BACKEND, "gloo"),
            ReplicaSet("model", "default", "DDP", Standing.MANAGED, ("weight",), STACK, (4,)),
        )

    def send(self, *events):
        data = b"".join(framed(pickle.dumps(event)) for event in events)
        self._watcher.messages.append(Output(self._process, "events", data))

    def answer(self, look):
        self.on_look(look)
        self.send(StateReply((self._thread,), still=self._thread.role is Role.WAITING))

    def issue(self, op, **fields):
        self._issued += 1
        self._collectives += "peer" not in fields
        record = Collective(op, dtype="float32", stack=STACK, device="cpu", **fields)
        self.send(Unrepeated(record) if record.tag else record)

    def step(self, digest=b"same", **fields):
        """As DDP with an optimizer does. Only the first snapshot has the stack."""
        self.issue("all_reduce", numel_in=4, numel_out=4)
        self._steps += 1
        if self._steps == 1:
            self.send(Snapshot("model", Moment(self._collectives, 0, False), b"same", 1))
        moment, stack = Moment(self._collectives, 0, True), STACK if self._steps == 1 else None
        self.send(Snapshot("model", moment, digest, self._steps, stack, **fields))

    def free_the_model(self, digest):
        self.send(Snapshot("model", THE_END, digest, self._steps, model_steps=self._steps))

    def block_in_recv(self, peer):
        self.issue("recv", numel_out=1, peer=peer)
        self._thread = ThreadState("main", Role.WAITING, STACK, records=(self._issued - 1,))

    def destroy(self):
        self.send(Destroyed("default", STACK))

    def die(self, code=UNEXPLAINED):
        self.is_alive = False
        self._watcher.messages.append(Gone(self._process, code))

    def finish(self):
        self.send(Finished())
        self.die()


def train(ranks, steps=3):
    for _ in range(steps):
        for rank in ranks:
            rank.step()


def drift(ranks, steps=3):
    for _ in range(steps):
        for rank in ranks:
            rank.step(b"odd%d" % rank.rank, reduced=False)


def deadlock(one, other):
    one.block_in_recv(other.rank)
    other.block_in_recv(one.rank)
