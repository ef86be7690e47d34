"""The decisions that only NCCL needs, on hand-built records and flight-recorder entries."""

import json
from dataclasses import replace

from pytest_distrepro._analysis.ledger import Ledger
from pytest_distrepro._analysis.waits import deadlocked, stuck_ranks
from pytest_distrepro._model.records import Collective, Group
from pytest_distrepro._model.run import Ending, RankLog, Role, Run, Status, ThreadState
from pytest_distrepro._postmortem.dumps.unfinished import unfinished_records
from pytest_distrepro._report.wording import explain

REDUCE = Collective("all_reduce", numel_in=4, numel_out=4, device="cuda")
SEND = Collective("send", numel_in=4, peer=1, device="cuda")


def entry(name, number, done, is_p2p=False):
    return {
        "process_group": ["0", "default_pg"],
        "profiling_name": f"nccl:{name}",
        "is_p2p": is_p2p,
        "p2p_seq_id" if is_p2p else "collective_seq_id": number,
        "state": "completed" if done else "scheduled",
        "retired": False,
    }


def unfinished(entries, records):
    dump = json.dumps({"version": "2.10", "entries": entries})
    return unfinished_records(dump.encode(), records, {"0": "default"})[0][:1]


def test_the_oldest_unfinished_record_is_found_past_cpu_ops_and_a_wrapped_ring():
    records = [REDUCE] * 5 + [replace(REDUCE, device="cpu"), REDUCE]
    entries = [entry("all_reduce", number, done=number == 4) for number in (4, 5, 6)]
    assert unfinished(entries, records) == (4,)
    assert unfinished(entries[:1], records) == ()


def test_a_coalesced_call_takes_the_state_of_its_closing_entry():
    def batch(number, done):
        sends = [entry("send 0->1", number, done=False, is_p2p=True)] * 2
        return [*sends, entry("coalesced", number, done)]

    assert unfinished(batch(1, True) + batch(2, False), [SEND] * 4) == (2,)
    parts = [entry("broadcast", 1, done=False)] * 2
    assert unfinished([*parts, entry("coalesced", 1, True)], [REDUCE]) == ()
    assert unfinished([*parts, entry("coalesced", 1, False)], [REDUCE] * 2) == (1,)


def hung(programs, unfinished, groups=(), has_device=True):
    """Each host is blocked in a synchronize, which the recorder cannot see into."""
    syncing = (ThreadState("main", Role.ACTIVE),)
    logs = [
        RankLog(rank, Status.RUNNING, records=records, threads=syncing, unfinished=unfinished)
        for rank, records in enumerate(programs)
    ]
    everyone = tuple(range(len(programs)))
    known = {name: Group(name, everyone, has_device=has_device) for name in ("default", *groups)}
    return Run(logs, known, backend="nccl", ending=Ending.TIMEOUT, timeout=60, ending_seconds=60)


def test_all_joined_and_none_finished():
    (finding,) = explain(hung([[REDUCE] * 3] * 8, unfinished=(1,)))
    assert (finding.kind, finding.culprits) == ("transport_stall", ())
    assert "collective #2" in finding.message


def test_with_everything_finished_the_stall_is_outside_communication():
    (finding,) = explain(hung([[REDUCE]] * 2, unfinished=()))
    assert finding.kind == "stall"


def test_a_first_barrier_without_a_device():
    barrier = Collective("barrier", device="cuda")
    for has_device, kind in {False: "barrier_deadlock", True: "transport_stall"}.items():
        (finding,) = explain(hung([[barrier]] * 2, (0,), has_device=has_device))
        assert finding.kind == kind


def test_crossed_groups_are_not_blamed_on_the_network():
    order = [REDUCE, replace(REDUCE, group="1")]
    (finding,) = explain(hung([order, order[::-1]], (0, 1), groups=["1"]))
    assert "in different orders" in finding.advice


def test_an_op_that_finished_ranks_never_joined_is_proven_without_a_wait():
    run = hung([[REDUCE], [], []], unfinished=())
    run.ending = Ending.STOPPED
    for log in run.ranks[1:]:
        log.status, log.threads, log.still = Status.FINISHED, (), True
    ledger = Ledger(run)
    assert deadlocked(ledger, stuck_ranks(ledger))
    (finding,) = explain(run)
    assert (finding.kind, finding.culprits) == ("missing_rank", (0,))
