"""What each waiting thread waits for, from entries that are written here as CUDA's calls would."""

import pytest

from pytest_distrepro._model.records import Collective
from pytest_distrepro._record.gpu import streams as streams_module
from pytest_distrepro._record.gpu.cuda_log import CudaEntry, CudaStep
from pytest_distrepro._record.gpu.streams import Streams

THREAD = 1
DEFAULT, SIDE, NCCLS = 0, 10, 20


class Log:
    def __init__(self):
        self.entries = []

    def add(self, step, **fields):
        self.entries.append(CudaEntry(step, THREAD, **fields))

    def mark(self, step, first, second):
        self.add(step, stream=first, event=second)

    def read(self):
        entries, self.entries = self.entries, []
        return entries


class Rank:
    def __init__(self):
        self.log, self.streams = Log(), Streams()
        self.streams.follow(self.log)

    def launch(self, index, stream, group="default"):
        """The call's end is the event whose handle is 100 more than its index."""
        record = Collective("all_reduce", group, device="cuda")
        self.streams.launching(
            record,
            (index,),
            lambda: self.log.add(CudaStep.RECORD, stream=stream, event=100 + index),
        )

    @property
    def awaited(self):
        wait = self.streams.waits().get(THREAD)
        return wait.records if wait else ()


@pytest.fixture
def rank():
    return Rank()


def test_a_sync_waits_only_for_what_its_stream_waits_for(rank):
    rank.launch(0, NCCLS)
    rank.log.add(CudaStep.STREAM_SYNC, stream=DEFAULT)
    assert rank.awaited == ()
    rank.log.add(CudaStep.RETURNED)
    rank.log.add(CudaStep.WAIT, stream=DEFAULT, event=100)
    rank.log.add(CudaStep.STREAM_SYNC, stream=DEFAULT)
    assert rank.awaited == (0,)


def test_a_device_sync_waits_for_every_communicator_on_its_card(rank):
    rank.launch(0, NCCLS)
    rank.launch(1, SIDE, "other")
    rank.log.add(CudaStep.DEVICE_SYNC, card=1)
    assert rank.awaited == ()
    rank.log.add(CudaStep.DEVICE_SYNC, card=0)
    assert rank.awaited == (0, 1)


@pytest.mark.parametrize(
    ("outcome", "unended"), [(CudaStep.RETURNED, {}), (CudaStep.FAILED, {0: ()})]
)
def test_only_a_sync_that_succeeds_has_seen_its_calls_end(rank, outcome, unended):
    rank.launch(0, DEFAULT)
    rank.log.add(CudaStep.EVENT_SYNC, event=100)
    rank.log.add(outcome)
    assert (rank.awaited, rank.streams.behind()) == ((), unended)


def test_calls_queue_behind_their_stream_and_their_communicator(rank):
    rank.launch(0, DEFAULT)
    rank.launch(1, DEFAULT, "other")
    rank.launch(2, SIDE)
    assert rank.streams.behind() == {0: (), 1: (0,), 2: (0,)}


@pytest.mark.parametrize("step", [CudaStep.FREE, CudaStep.UPLOAD])
def test_a_call_that_may_wait_counts_once_it_has_lasted(rank, step, monkeypatch):
    monkeypatch.setattr(streams_module.time, "monotonic", lambda: 50.0)
    rank.launch(0, DEFAULT)
    rank.log.add(step)
    assert rank.awaited == ()
    monkeypatch.setattr(streams_module.time, "monotonic", lambda: 60.0)
    assert rank.awaited == (0,)
    rank.log.add(CudaStep.RETURNED)
    assert (rank.awaited, rank.streams.behind()) == ((), {0: ()})


def test_a_barrier_that_raises_after_its_launch_is_not_left_in_the_queue(rank):
    def barrier():
        rank.log.add(CudaStep.RECORD, event=100)
        rank.log.add(CudaStep.STREAM_SYNC)
        assert rank.awaited == (0,)
        rank.log.add(CudaStep.FAILED)
        raise RuntimeError("an earlier kernel failed")

    with pytest.raises(RuntimeError):
        rank.streams.launching(Collective("barrier", device="cuda"), (0,), barrier)
    assert rank.streams.behind() == {}


def test_no_wait_outlives_lost_entries(rank):
    rank.launch(0, DEFAULT)
    rank.log.add(CudaStep.STREAM_SYNC)
    assert rank.awaited == (0,)
    rank.log.add(CudaStep.LOST)
    assert rank.awaited == ()
