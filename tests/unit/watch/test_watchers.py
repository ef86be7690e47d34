"""What watchers say of a job, and when. The clock and the ranks are simulated."""

import errno
import signal
from pathlib import Path

import pytest

from pytest_distrepro._model.channel import ExceptionPending, Failed, PeakMeasured
from pytest_distrepro._model.findings import Kind
from pytest_distrepro._model.replicas import EARLY_STEPS, Overflow
from pytest_distrepro._model.run import Failure
from pytest_distrepro._watch.messages import SILENCE, STOPPED_RECORDING

from .simulation import TIMEOUT, Job, deadlock, drift, train


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path, stop=True)


@pytest.fixture
def watcher(job):
    return job.add_watcher()


@pytest.fixture
def ranks(job, watcher):
    ranks = watcher.start([0, 1])
    train(ranks)
    job.wait(1)
    return ranks


def test_a_stall_is_reported_at_the_timeout_and_withdrawn(job, watcher, ranks):
    job.wait(TIMEOUT - 3)
    assert watcher.said == ""
    job.wait(5)
    assert (watcher.kinds, watcher.stops) == (["stall"], False)
    train(ranks)
    job.wait(1)
    assert "moving again" in watcher.said
    assert watcher.link.findings[0]["withdrawn"]


def test_a_stall_that_ends_during_the_last_look_is_not_reported(job, watcher, ranks):
    woken = []

    def wake(look):
        if look.last:
            woken.append(ranks[0].step())

    ranks[0].on_look = wake
    ranks[1].step()
    job.wait(TIMEOUT + 10)
    assert (len(woken), watcher.said) == (1, "")


def test_training_is_followed_across_a_save(job, watcher, ranks):
    ranks[0].step()  # This snapshot waits for rank 1's when the state is saved.
    job.wait(1)
    watcher.node.coordinator.save()
    ranks[1].step(b"odd!")
    drift(ranks)
    job.wait(0.5)
    (verdict,), _ = job.explain()
    assert (verdict.kind, verdict.proven) == ("replica_divergence", False)
    assert "step 4" in verdict.message


def test_another_node_takes_over_from_the_saved_state(job, watcher):
    other = job.add_watcher()
    ranks = [*watcher.start([0], size=3), *other.start([1, 2], size=3)]
    train(ranks)
    job.wait(1)
    watcher.node.coordinator.save()
    train(ranks)
    job.wait(1)
    job.kill(watcher)
    job.wait(SILENCE - 2)
    assert other.node.coordinator is None
    job.wait(4)
    train(ranks)
    deadlock(*ranks[1:])
    job.wait(2 * SILENCE + 5)
    assert (other.kinds, other.link.findings[0]["proven"]) == (["p2p_deadlock"], True)
    assert other.stops


def test_a_verdict_needs_no_room_on_the_disk(job, watcher, ranks, monkeypatch):
    said_by_then = []

    def write_bytes(path, data):
        said_by_then.append(watcher.said)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    deadlock(*ranks)
    job.wait(5)
    assert "p2p_deadlock" in said_by_then[0]
    assert watcher.stops
    assert "warning: could not keep the evidence" in watcher.said
    assert "warning: could not save the watcher's state" in watcher.said
    assert "kept the evidence" not in watcher.said


def test_drifting_replicas_are_reported_once_while_the_job_runs(tmp_path):
    job = Job(tmp_path, stop=True, strict=True)
    watcher = job.add_watcher()
    ranks = watcher.start([0, 1])
    for _ in range(20):
        drift(ranks)
        job.wait(1)
    (finding,) = watcher.link.findings
    assert (finding["kind"], finding["severity"]) == ("replica_divergence", "error")
    assert (finding["proven"], watcher.stops) == (False, False)

    for rank in ranks:
        rank.die(-signal.SIGTERM)
    job.wait(1)
    assert watcher.said.count("replica_divergence:") == len(watcher.link.findings) == 1
    assert [verdict.kind for verdict in job.explain()[0]] == ["replica_divergence"]


def test_drifting_replicas_are_reported_for_a_job_that_is_cancelled_at_once(job, watcher, ranks):
    drift(ranks)
    for rank in ranks:
        rank.die(-signal.SIGTERM)
    job.wait(1)
    (finding,) = watcher.link.findings
    assert (finding["kind"], finding["severity"]) == ("replica_divergence", "warning")


def test_the_end_of_the_job_proves_a_suspected_divergence(job, watcher, ranks):
    drift(ranks)
    job.wait(10)
    assert [finding["proven"] for finding in watcher.link.findings] == [False]
    for rank in ranks:
        rank.free_the_model(b"odd%d" % rank.rank)
        rank.finish()
    job.wait(1)
    assert [finding["proven"] for finding in watcher.link.findings] == [True]


def test_a_divergence_that_is_proven_stops_a_job_that_goes_on(job, watcher, ranks):
    drift(ranks)
    for rank in ranks:
        rank.free_the_model(b"odd%d" % rank.rank)
    job.wait(20)
    assert watcher.link.stop_for == "replicas differ after optimizer step 4: weight"
    assert "the job goes on" not in watcher.said


def test_a_kind_that_is_ignored_is_not_reported(tmp_path):
    job = Job(tmp_path, unchecked=frozenset({Kind.REPLICA_DIVERGENCE}))
    watcher = job.add_watcher()
    drift(watcher.start([0, 1]))
    job.wait(10)
    assert (watcher.said, job.explain()[0]) == ("", [])


def test_values_that_are_not_finite_are_reported_once_and_are_not_why_it_stops(job, watcher, ranks):
    for rank in ranks:
        rank.step(overflow=Overflow("weight", finite_after=3))
    job.wait(20)
    assert (watcher.kinds, watcher.stops) == (["not_finite"], False)
    deadlock(*ranks)
    job.wait(10)
    assert watcher.kinds == ["not_finite", "p2p_deadlock"]
    assert "wait for each other" in watcher.link.stop_for


def test_a_model_that_stands_still_is_reported_until_it_changes(job, watcher, ranks):
    for _ in range(EARLY_STEPS):
        for rank in ranks:
            rank.step(has_rate=True)
    job.wait(10)
    assert watcher.kinds == ["no_training"]
    assert "no_training (a warning): " in watcher.said
    for rank in ranks:
        rank.step(b"next")
    job.wait(10)
    assert [finding["withdrawn"] for finding in watcher.link.findings] == [True]


def test_a_suspected_divergence_is_withdrawn_if_the_replicas_are_averaged(job, watcher, ranks):
    drift(ranks)
    job.wait(10)
    train(ranks)
    job.wait(10)
    assert [finding["withdrawn"] for finding in watcher.link.findings] == [True]
    assert watcher.said.count("brought those replicas together") == 1


def test_explain_tells_a_dead_watcher_from_a_quiet_job(job, watcher, ranks):
    job.wait(10)
    verdicts, notes = job.explain()
    assert (verdicts, "still watched" in notes, "dead" in notes) == ([], True, False)
    job.kill(watcher)
    verdicts, notes = job.explain()
    assert (verdicts, "still watched" in notes, "dead" in notes) == ([], False, True)


def test_explain_says_that_a_world_was_given_up(job, watcher, ranks):
    ranks[0].die(STOPPED_RECORDING)
    job.wait(1)
    assert "Watching stopped before world 1 ended" in job.explain()[1]


@pytest.mark.parametrize("weightless", [False, True])
def test_every_node_learns_how_full_the_virtual_cards_got(tmp_path, weightless):
    job = Job(tmp_path, virtual=True, weightless=weightless)
    watchers = [job.add_watcher(), job.add_watcher()]
    ranks = [watcher.start([rank], size=2)[0] for rank, watcher in enumerate(watchers)]
    train(ranks)
    for rank in ranks:
        rank.send(PeakMeasured((rank.rank + 1) << 30))
        rank.finish()
    job.wait(2)
    assert [watcher.link.peak_gpu_bytes for watcher in watchers] == [[1 << 30, 2 << 30]] * 2
    assert ("2.0 GiB on rank 1" in watchers[0].said) == bool(watchers[0].said) == weightless


def raise_an_error(rank):
    rank.send(Failed(Failure("ValueError", "no such file")))
    rank.finish()


ENDS = {
    "is killed": lambda rank: rank.die(),
    "is terminated": lambda rank: rank.die(-signal.SIGTERM),
    "raises": raise_an_error,
    "goes on": lambda rank: None,
}


@pytest.mark.parametrize("end", ENDS)
def test_a_world_that_is_over_is_not_judged(job, watcher, ranks, end):
    for rank in ranks:
        rank.destroy()
    job.wait(5)
    ENDS[end](ranks[0])
    job.wait(TIMEOUT + 10)
    assert (watcher.said, job.explain()) == ("", ([], ""))


def test_a_rank_may_go_once_it_has_left_though_its_peer_has_not_yet(job, watcher, ranks):
    ranks[0].destroy()
    ranks[0].die()
    job.wait(10)
    ranks[1].destroy()
    ranks[1].finish()
    job.wait(1)
    assert watcher.said == ""


def test_a_rank_that_leaves_early_is_still_blamed(job, watcher, ranks):
    ranks[1].block_in_recv(0)
    ranks[0].destroy()
    ranks[0].die()
    job.wait(10)
    assert [(each["proven"], each["culprits"]) for each in watcher.link.findings] == [(True, [0])]


def test_an_exception_is_reported_though_its_finally_block_destroyed_the_world(job, watcher, ranks):
    ranks[0].send(ExceptionPending(Failure("ValueError", "no such file", when="clean-up")))
    for rank in ranks:
        rank.destroy()
    raise_an_error(ranks[0])
    job.wait(15)
    assert watcher.kinds == ["rank_error"]


def test_the_saved_state_does_not_grow_with_the_tags(job, watcher, ranks, monkeypatch):
    monkeypatch.setattr("pytest_distrepro._watch.forgetting.calls_kept", lambda ranks: 20)
    tags, sizes = iter(range(1000, 10_000)), []
    for _ in range(20):
        for _, tag in zip(range(50), tags, strict=False):
            ranks[0].issue("send", numel_in=1, peer=1, tag=tag)
            ranks[1].issue("recv", numel_out=1, peer=0, tag=tag)
        job.wait(0.3)
        watcher.node.coordinator.save()
        sizes.append((job.folder / "job-1" / "state").stat().st_size)
    assert max(sizes[10:]) < 1.1 * max(sizes[:10])
    deadlock(*ranks)
    job.wait(5)
    assert watcher.kinds == ["p2p_deadlock"]
