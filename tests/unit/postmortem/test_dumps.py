"""Flight-recorder dumps of NCCL, built here as torch's source writes them."""

import json
import os
import pickle
import sys

import pytest

from pytest_distrepro._model.errors import InputError
from pytest_distrepro._postmortem.diagnosis import explain
from pytest_distrepro._postmortem.reading import read_runs


def only_run(*paths, ranks=None):
    ((_, run),) = read_runs(paths, ranks)
    return run


def verdicts(*paths, ranks=None):
    return [(f.kind, f.culprits, f.proven) for f in explain(only_run(*paths, ranks=ranks))]


def test_a_dump_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "rank_0").write_bytes(pickle.dumps({"version": "2.10", "entries": [Payload()]}))
    with pytest.raises(InputError, match="refers to code"):
        read_runs([tmp_path])
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit on memory")
def test_a_damaged_pickle_cannot_claim_gigabytes(tmp_path):
    (tmp_path / "rank_0").write_bytes(b"\x80\x02X\x07\x00\x00\x00entriesr\x00\x00\x00\x04.")
    with pytest.raises(InputError, match="MemoryError"):
        read_runs([tmp_path])


class Rank:
    """One rank's recorder under NCCL."""

    def __init__(self, rank, groups):
        self.rank, self.groups, self.entries, self.counts = rank, groups, [], {}

    def entry(self, name, group, sizes, done):
        self.entries.append(
            {
                "record_id": len(self.entries),
                "process_group": (group, "default_pg" if group == "0" else "undefined"),
                "collective_seq_id": self.counts.get(group, 0),
                "profiling_name": f"nccl:{name}",
                "input_sizes": [[size] for size in sizes[:1]],
                "output_sizes": [[size] for size in sizes[-1:]],
                "input_dtypes": ["BFloat16"] * bool(sizes),
                "state": "completed" if done else "scheduled",
                "retired": done,
            }
        )

    def call(self, name="all_reduce", group="0", sizes=(8,), done=True):
        self.counts[group] = self.counts.get(group, 0) + 1
        self.entry(name, group, sizes, done)

    def transfer(self, op, peer, group="0", size=8, done=True):
        places = self.groups[group]
        arrow = "->" if op == "send" else "<-"
        name = f"{op} {places.index(self.rank)}{arrow}{places.index(peer)}"
        self.entry(name, group, (size,), done)

    def batch(self, *transfers, done=True):
        for op, peer in transfers:
            self.transfer(op, peer, done=False)
        self.entry("coalesced", "0", (), done)


@pytest.fixture(scope="module")
def nccl(tmp_path_factory):
    def dumps(step, groups=None, keep=None, edit=lambda dump: None):
        folder = tmp_path_factory.mktemp("nccl")
        groups = {"0": [0, 1, 2, 3], **(groups or {})}
        for number in range(4):
            rank = Rank(number, {name: some for name, some in groups.items() if number in some})
            rank.call("all_reduce_barrier", sizes=(1,))
            step(rank)
            dump = {
                "version": "2.10",
                "comm_lib_version": "2.29.7",
                "pg_config": {name: {"ranks": str(some)} for name, some in rank.groups.items()},
                "entries": rank.entries[-keep:] if keep else rank.entries,
            }
            edit(dump)
            encoded = pickle.dumps(dump) if number % 2 else json.dumps(dump).encode()
            (folder / f"nccl_trace_rank_{number}").write_bytes(encoded)
        return folder

    return dumps


def ring(me, done=True):
    me.batch(("send", (me.rank + 1) % 4), ("recv", (me.rank - 1) % 4), done=done)


def healthy_pipeline(me):
    for _ in range(5):
        if me.rank > 0:
            me.transfer("recv", me.rank - 1)
        if me.rank < 3:
            me.transfer("send", me.rank + 1)
        ring(me)
        me.call()


def uneven_all_gather(me):
    me.counts["0"] += 1
    for root in range(4):
        me.entry("_broadcast_oop", "0", (me.rank + 1, root + 1), done=False)
    me.entry("ALLGATHER_coalesced", "0", (), done=True)


def running(me):
    for _ in range(me.rank):
        me.call()
    me.call(done=False)


def all_stuck(me):
    me.call("_reduce_scatter_base", sizes=(32, 8), done=False)
    for _ in range(me.rank):
        me.call(done=False)


def one_has_yet_to_finish(me):
    me.call(done=me.rank != 2)


def one_absent(me):
    if me.rank != 2:
        me.call(done=False)


def aborted(me):
    if me.rank != 2:
        me.call()
        me.entries[-1].update(time_discovered_completed_ns=661 * 10**9, timeout_ms=600_000)


def coalesced_sizes_differ(me):
    me.call("all_gather_into_tensor_coalesced", sizes=(3, 12) if me.rank else (2, 8), done=False)


def crossed_groups(me):
    for group in ("0", "1") if me.rank else ("1", "0"):
        me.call(group=group, done=False)


def both_receive(me):
    if me.rank in (1, 3):
        me.transfer("recv", 4 - me.rank, group="2", done=False)


def both_send_first(me):
    if me.rank < 2:
        me.transfer("send", 1 - me.rank, done=False)
        me.transfer("recv", 1 - me.rank, done=False)


def transfer_sizes_differ(me):
    if me.rank < 2:
        me.transfer(("send", "recv")[me.rank], 1 - me.rank, size=8 + me.rank, done=False)


def ring_lacks_a_rank(me):
    ring(me)
    if me.rank != 2:
        ring(me, done=False)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (healthy_pipeline, []),
        (uneven_all_gather, []),
        (running, []),
        (all_stuck, [("transport_stall", (), False)]),
        (one_has_yet_to_finish, [("transport_stall", (), False)]),
        (one_absent, [("missing_rank", (2,), True)]),
        (aborted, [("missing_rank", (2,), True)]),
        (coalesced_sizes_differ, [("collective_mismatch", (0,), True)]),
        (crossed_groups, [("group_cycle", (0,), False)]),
        (both_receive, [("p2p_deadlock", (), True)]),
        (both_send_first, [("p2p_deadlock", (), False)]),
        (transfer_sizes_differ, [("p2p_mismatch", (), True)]),
        (ring_lacks_a_rank, [("p2p_deadlock", (2,), True)]),
    ],
)
def test_nccl_dumps(nccl, step, expected):
    folder = nccl(step, {"1": [0, 1, 2, 3], "2": [1, 3]})
    assert verdicts(folder) == expected
    assert only_run(folder).environment == {"nccl": "2.29.7"}


@pytest.mark.parametrize("keep", range(1, 14))
def test_a_healthy_pipeline_stays_healthy_wherever_the_ring_wraps(nccl, keep):
    assert verdicts(nccl(healthy_pipeline, keep=keep)) == []


def test_the_format_before_torch_2_4_numbers_transfers_too(nccl):
    def renumber(dump):
        del dump["pg_config"]
        for number, entry in enumerate(dump["entries"], 1):
            del entry["collective_seq_id"], entry["process_group"], entry["retired"]
            entry.update(seq_id=number, pg_id=0)

    def step(me):
        healthy_pipeline(me)
        one_absent(me)

    assert verdicts(nccl(healthy_pipeline, edit=renumber)) == []
    assert verdicts(nccl(step, edit=renumber)) == [("missing_rank", (2,), True)]


def test_groups_that_share_a_name_are_told_apart(nccl):
    def rename(dump):
        own = next(name for name in dump["pg_config"] if name != "0")
        dump["pg_config"]["split"] = dump["pg_config"].pop(own)
        dump["entries"][-1]["process_group"] = ("split", "tp")

    def step(me):
        me.call(group="ab"[me.rank // 2], sizes=(1 + me.rank // 2,))

    assert verdicts(nccl(step, {"a": [0, 1], "b": [2, 3]}, edit=rename)) == []


def test_a_member_that_never_used_an_unlisted_group(nccl):
    def step(me):
        if me.rank == 0:
            me.call("all_gather", group="1", sizes=(4, 8), done=False)

    folder = nccl(step, edit=lambda dump: dump["pg_config"].clear())
    assert verdicts(folder) == [("missing_rank", (), False)]
    assert "Ranks 1-3 are in no collective." in explain(only_run(folder))[0].notes[0]


def test_a_recorder_that_was_off(nccl):
    with pytest.raises(InputError, match="TORCH_FR_BUFFER_SIZE"):
        read_runs([nccl(lambda me: me.entries.clear())])
