"""What torch's polls of a call's two events say about the call."""

import pytest

from pytest_distrepro._record.gpu.cuda_log import PollAnswers, Recording
from pytest_distrepro._record.gpu.polls import Polled, Polls
from pytest_distrepro._record.gpu.streams import Launch

NOTHING = PollAnswers()


def poll_the_last(*calls, records_start=True):
    """Each call is the answers about its events, and is queued behind the call before it."""
    launches, answers = [], {}
    for index, own in enumerate(calls):
        events = [Recording(10 * index + place, 0.0) for place in range(len(own))]
        answers.update(zip(events, own, strict=True))
        launches.append(Launch((index,), (index - 1,) if index else (), 0, tuple(events)))
    return Polls(launches, answers.__getitem__, lambda _: records_start).of(launches[-1])


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [
        (NOTHING, NOTHING, Polled()),
        (PollAnswers(unready_at=2), NOTHING, Polled(unended_at=2, is_unstarted=True)),
        (PollAnswers(ready_by=1), PollAnswers(unready_at=3), Polled(begun_by=1, unended_at=3)),
        (
            PollAnswers(ready_by=1),
            PollAnswers(ready_by=4, unready_at=3),
            Polled(begun_by=1, ended_by=4),
        ),
    ],
)
def test_one_call(start, end, expected):
    assert poll_the_last((start, end)) == expected


def test_without_a_start_event_no_call_is_known_to_run():
    polled = poll_the_last((PollAnswers(unready_at=9),), records_start=False)
    assert (polled.ran_for, polled.is_unstarted, polled.unended_at) == (0, False, 9)


def test_a_call_runs_only_from_the_end_of_the_call_before_it():
    reached = PollAnswers(ready_by=1), PollAnswers(unready_at=9)
    assert poll_the_last(reached, reached).is_unstarted
    assert poll_the_last((PollAnswers(ready_by=1), PollAnswers(ready_by=7)), reached).ran_for == 2
