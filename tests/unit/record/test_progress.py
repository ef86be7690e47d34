"""The monitor and the ending main thread both read the flight recorder."""

import threading
from concurrent.futures import ThreadPoolExecutor

from pytest_distrepro._record.gpu import progress

DUMP = '{"version": "2.10", "entries": []}'


def read_from_two_threads(times):
    reader = progress.Progress([], dict)
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(lambda _: reader.read(), range(times)))


def test_readings_that_overlap_each_get_a_dump(monkeypatch):
    monkeypatch.setattr(progress, "_PATIENCE", 60)
    monkeypatch.setattr(progress.private, "nccl_flight_recorder", lambda: DUMP)
    assert set(read_from_two_threads(200)) == {progress.DeviceStanding(DUMP, (), ())}


def test_a_reading_that_blocks_holds_up_no_one_and_is_not_repeated(monkeypatch):
    released, askers = threading.Event(), []

    def blocked():
        askers.append(threading.current_thread())
        released.wait()
        return ""

    monkeypatch.setattr(progress, "_PATIENCE", 0.01)
    monkeypatch.setattr(progress.private, "nccl_flight_recorder", blocked)
    try:
        assert read_from_two_threads(4) == [None] * 4
        assert len(askers) <= 1
    finally:
        released.set()
