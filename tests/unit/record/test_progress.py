"""The monitor and the ending main thread both ask CUDA how far the GPU has got."""

import threading
from concurrent.futures import ThreadPoolExecutor

from pytest_distrepro._model.records import UNKNOWN_OP, Collective
from pytest_distrepro._record.looking import progress


def ask_from_two_threads(question, times):
    asker = progress.Asker()
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(lambda _: asker.ask(question), range(times)))


def test_a_record_that_was_withdrawn_during_a_look_reads_as_unknown():
    records = [Collective("send")]
    assert [progress.record_at(records, index).op for index in (0, 1)] == ["send", UNKNOWN_OP]


def test_questions_that_overlap_each_get_an_answer(monkeypatch):
    monkeypatch.setattr(progress, "_PATIENCE", 60)
    assert ask_from_two_threads(lambda: "dump", 200) == ["dump"] * 200


def test_a_question_that_blocks_holds_up_no_one_and_is_not_repeated(monkeypatch):
    released, askers = threading.Event(), []

    def blocked():
        askers.append(threading.current_thread())
        released.wait()

    monkeypatch.setattr(progress, "_PATIENCE", 0.01)
    try:
        assert ask_from_two_threads(blocked, 4) == [None] * 4
        assert len(askers) <= 1
    finally:
        released.set()
