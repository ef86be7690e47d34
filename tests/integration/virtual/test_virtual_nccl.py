"""torch's own ProcessGroupNCCL over the virtual NCCL: its values, and where it blocks."""

import ctypes
import json
import os
import signal
import time
from contextlib import contextmanager
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

BUFFER = (1 << 20) // 4  # The float32 values that a route holds.
NO_WATCHDOG_ACTION = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
USES_NCCL2 = torch.__version__ >= (2, 15) or os.environ.get("TORCH_DIST_USE_NCCL2") == "1"


def join(rank, store, *, eager=True, card=None):
    device = torch.device("cuda", rank if card is None else card)
    torch.cuda.set_device(device)
    size = int(os.environ["WORLD_SIZE"])
    bound = device if eager else None
    dist.init_process_group("nccl", store=store, rank=rank, world_size=size, device_id=bound)


def full(value, count=4, dtype=torch.float32):
    return torch.full((count,), value, dtype=dtype, device="cuda")


def connect(rank):
    """Uses the ring, and the routes between ranks 0 and 1, so no later call blocks the host."""
    dist.all_reduce(full(0))
    if rank < 2:
        ops = [dist.P2POp(op, full(0), 1 - rank) for op in (dist.isend, dist.irecv)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
    torch.cuda.synchronize()


def stays_pending(work):
    time.sleep(0.1)  # A busy machine makes this less searching, and never makes it fail.
    return not work.is_completed()


@contextmanager
def rank_0_waits_for_rank_1(rank, store, name):
    if rank == 0:
        store.set(f"{name} begun", "")
    if rank == 1:
        store.wait([f"{name} begun"])
        time.sleep(0.1)
        store.set(f"{name} joined", "")
    yield
    assert rank != 0 or store.check([f"{name} joined"]), f"{name} did not block the host"


def test_every_reduction_in_every_type(on_ranks):
    @on_ranks(3)
    def _(rank, store):
        join(rank, store)
        floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
        results = {"SUM": 12, "PRODUCT": 48, "MIN": 2, "MAX": 6, "AVG": 4}
        for dtype in [*floats, torch.int8, torch.uint8, torch.int32, torch.int64]:
            for name, expected in results.items():
                values = full(2 * rank + 2, dtype=dtype)
                dist.all_reduce(values, getattr(ReduceOp, name))
                torch.testing.assert_close(values, full(expected, dtype=dtype))
        for factor in (rank + 1.0, full(rank + 1, 1)):
            values = full(2)
            dist.all_reduce(values, dist._make_nccl_premul_sum(factor))
            assert values.tolist() == [12] * 4


@pytest.mark.parametrize("count", [3, BUFFER + 1])
def test_every_collective(on_ranks, count):
    @on_ranks(3)
    def _(rank, store):
        join(rank, store, eager=False)

        def rows(*values):
            return torch.stack([full(value, count) for value in values])

        mine, out = full(rank + 1, count), rows(0, 0, 0)
        dist.all_gather_into_tensor(out, mine)
        assert out.equal(rows(1, 2, 3))
        dist.reduce_scatter_tensor(mine, out.flatten())
        assert mine.equal(full(3 * (rank + 1), count))
        dist.all_to_all_single(out, rows(rank, 10 + rank, 20 + rank))
        assert out.equal(rows(0, 1, 2) + 10 * rank)
        dist.gather(mine, list(out) if rank == 1 else None, dst=1)
        assert rank != 1 or out.equal(rows(3, 6, 9))
        dist.scatter(mine, list(rows(4, 5, 6)) if rank == 2 else None, src=2)
        assert mine.equal(full(4 + rank, count))
        dist.reduce(mine, dst=2)
        assert mine.equal(full((4, 5, 15)[rank], count))
        dist.broadcast(mine, src=2)
        assert mine.equal(full(15, count))

        uneven = [full(0, size + 1) for size in range(3)]
        dist.all_gather(uneven, full(rank, rank + 1))
        assert torch.cat(uneven).tolist() == [0, 1, 1, 2, 2, 2]
        received = full(9, 3 * rank)
        dist.all_to_all_single(received, full(rank, 3), [rank] * 3, [0, 1, 2])
        assert received.tolist() == sorted([0, 1, 2] * rank)
        objects = [None] * 3
        dist.all_gather_object(objects, {"rank": rank})
        assert objects == [{"rank": each} for each in range(3)]
        together = [full(1), full(2, 7)]
        with dist._coalescing_manager():
            for values in together:
                dist.all_reduce(values)
        assert torch.cat(together).tolist() == [3] * 4 + [6] * 7
        dist.barrier()
        dist.destroy_process_group()


def test_the_host_runs_ahead_of_a_collective_and_then_sleeps(on_ranks):
    @on_ranks(2)
    def _(rank, store):
        join(rank, store)
        connect(rank)
        values = full(1)
        if rank == 0:
            store.set("pid", str(os.getpid()))
            dist.all_reduce(values)
            doubled = values * 2
            assert not torch.cuda.current_stream().query()
            store.set("ran ahead", "")
            assert doubled.tolist() == [4] * 4
            return
        store.wait(["ran ahead"])
        pid = int(store.get("pid"))
        while True:  # A thread that polls is never seen to rest.
            before = naps_of_our_threads(pid)
            time.sleep(0.2)
            if naps_of_our_threads(pid) == before and psutil.Process(pid).status() == "sleeping":
                break
        assert {"virtual_gpu", "virtual_nccl"} < set(before)
        dist.all_reduce(values)
        torch.cuda.synchronize()


def naps_of_our_threads(pid):
    threads = [psutil.Process(thread.id) for thread in psutil.Process(pid).threads()]
    ours = [each for each in threads if each.pid == pid or each.name().startswith("virtual_")]
    return {thread.name(): thread.num_ctx_switches() for thread in ours}


@pytest.mark.parametrize("eager", [True, False])
def test_set_up_blocks_the_host(on_ranks, eager):
    @on_ranks(3)
    def _(rank, store):
        if eager:
            with rank_0_waits_for_rank_1(rank, store, "init"):
                join(rank, store)
            with rank_0_waits_for_rank_1(rank, store, "a split that leaves rank 1 out"):
                dist.new_group([0, 2])
        else:
            join(rank, store, eager=False)
        with rank_0_waits_for_rank_1(rank, store, "the first collective"):
            dist.all_reduce(full(1), async_op=True)
        if rank < 2:
            with rank_0_waits_for_rank_1(rank, store, "the first send"):
                (dist.isend, dist.irecv)[rank](full(1), 1 - rank)
            with rank_0_waits_for_rank_1(rank, store, "the first receive"):
                (dist.irecv, dist.isend)[rank](full(1), 1 - rank)
        with rank_0_waits_for_rank_1(rank, store, "a barrier"):
            dist.barrier()
        with rank_0_waits_for_rank_1(rank, store, "shutting down"):
            dist.all_reduce(full(1), async_op=True)
            dist.destroy_process_group()


def test_sends_finish_alone_until_the_buffer_is_full(on_ranks):
    @on_ranks(2)
    def _(rank, store):
        join(rank, store)
        connect(rank)
        for name, counts in {"many": [1] * 9, "large": [BUFFER, 1], "huge": [BUFFER + 1]}.items():
            if rank == 0:
                for index, count in enumerate(counts[:-1]):
                    dist.send(full(index, count), 1, tag=index)
                torch.cuda.synchronize()
                last = dist.isend(full(len(counts) - 1, counts[-1]), 1)
                assert stays_pending(last)
                store.set(name, "")
            else:
                store.wait([name])
                for index, count in enumerate(counts):
                    received = full(-1, count)
                    dist.recv(received, 0, tag=99 - index)  # Tags are ignored.
                    assert received.equal(full(index, count))
            torch.cuda.synchronize()


def test_what_else_finishes_alone(on_ranks):
    @on_ranks(2)
    def _(rank, store):
        join(rank, store)
        connect(rank)
        if rank == 0:
            dist.all_reduce(full(1, 0))
        else:
            store.wait(["done alone"])
        values = full(rank + 1)
        dist.broadcast(values, src=0)
        dist.reduce(values, dst=1)
        assert values.tolist() == [rank + 1] * 4
        store.set("done alone", "")


def test_a_broadcast_and_a_reduce_pass_along_the_ring(on_ranks):
    @on_ranks(3)
    def _(rank, store):
        join(rank, store)
        connect(rank)
        # Both go from rank 1 through rank 2 to rank 0. Rank 2 comes only when rank 1 is through.
        for name, root, total in (("broadcast", 1, 1), ("reduce", 0, 3)):
            if rank == 2:
                store.wait([f"{name} checked"])
            values = full(rank)
            work = getattr(dist, name)(values, root, async_op=True)
            if rank == 0:
                store.wait([f"{name} 1 done"])
                assert stays_pending(work)
                store.set(f"{name} checked", "")
            torch.cuda.synchronize()
            store.set(f"{name} {rank} done", "")
            assert rank != 0 or values.tolist() == [total] * 4

        # A rank in the middle needs none of those after it.
        if rank == 0:
            store.wait(["middle done"])
        dist.broadcast(full(rank), 1)
        torch.cuda.synchronize()
        if rank == 2:
            store.set("middle done", "")


def test_a_route_can_be_given_nvlinks_buffer(on_ranks):
    @on_ranks(2, NCCL_P2P_PCI_CHUNKSIZE="524288")
    def _(rank, store):
        join(rank, store)
        connect(rank)
        values = full(rank, 4 * BUFFER)
        dist.send(values, 1 - rank)
        dist.recv(values, 1 - rank)
        assert values[-1].item() == 1 - rank


def test_each_algorithm_connects_at_its_first_use(on_ranks):
    @on_ranks(2, NCCL_ALGO="Ring;AllReduce:Tree")
    def _(rank, store):
        join(rank, store)
        dist.broadcast(full(1), 0)
        with rank_0_waits_for_rank_1(rank, store, "the first use of the tree"):
            dist.all_reduce(full(1), async_op=True)


def test_under_launch_blocking_a_call_waits_for_its_kernel(on_ranks):
    @on_ranks(2, CUDA_LAUNCH_BLOCKING="1")
    def _(rank, store):
        join(rank, store)
        connect(rank)
        values = full(1)
        with rank_0_waits_for_rank_1(rank, store, "an asynchronous call"):
            dist.all_reduce(values, async_op=True)
        with pytest.raises(RuntimeError, match="aten::index failed on a virtual GPU"):
            values[full(7, dtype=torch.long)]


@pytest.mark.parametrize("ending", ["destroy", "abort", "exit"])
def test_destroying_waits_for_the_peers_on_the_host(on_ranks, ending):
    @on_ranks(3)
    def _(rank, store):
        os.environ["NCCL_HOSTID"] = "far" if rank == 2 else "near"
        join(rank, store)
        connect(rank)
        if rank == 2:
            store.wait(["destroyed"])
            return
        with rank_0_waits_for_rank_1(rank, store, "destroying"):
            if rank == 0 or ending == "destroy":
                dist.destroy_process_group()
            elif ending == "abort":
                dist.distributed_c10d._abort_process_group()
            else:
                os.kill(os.getpid(), signal.SIGKILL)
        if rank == 0:
            store.set("destroyed", "")


def test_a_communicator_keeps_its_order_across_streams_and_others_pass_it(on_ranks):
    @on_ranks(2)
    def _(rank, store):
        join(rank, store)
        other = dist.new_group()
        connect(rank)
        dist.all_reduce(full(1), group=other)
        if rank == 1:
            store.wait(["checked"])
        dist.all_reduce(full(1), async_op=True)
        with torch.cuda.stream(side := torch.cuda.Stream()):
            dist.broadcast(full(1), src=0)
        if rank == 0:
            dist.broadcast(full(1), src=0, group=other)
            torch.cuda.current_stream().synchronize()
            assert not side.query()
            store.set("checked", "")
        torch.cuda.synchronize()


@pytest.mark.parametrize(
    "call",
    [
        lambda rank: dist.all_reduce(full(1, 4 + rank), async_op=True),
        lambda rank: dist.all_reduce(full(1), (ReduceOp.SUM, ReduceOp.MAX)[rank], async_op=True),
        lambda rank: dist.isend(full(1, 2 * BUFFER), 1) if rank == 0 else dist.irecv(full(1), 0),
        lambda rank: [dist.irecv(full(1), 1 - rank), dist.isend(full(1), 1 - rank)][0],
    ],
    ids=["sizes", "reductions", "transfer sizes", "both receive first"],
)
def test_calls_that_do_not_match_hang_until_an_abort(on_ranks, call):
    @on_ranks(2)
    def _(rank, store):
        join(rank, store)
        connect(rank)
        work = call(rank)
        store.set(f"issued {rank}", "")
        store.wait(["issued 0", "issued 1"])
        assert stays_pending(work)
        store.set(f"checked {rank}", "")
        store.wait(["checked 0", "checked 1"])
        dist.distributed_c10d._abort_process_group()
        torch.cuda.synchronize()


@pytest.mark.parametrize("nonblocking", ["0", "1"])
def test_splits_and_shrinking(on_ranks, nonblocking):
    @on_ranks(4, TORCH_NCCL_USE_COMM_NONBLOCKING=nonblocking)
    def _(rank, store):
        join(rank, store)
        half = dist.split_group(split_ranks=[[0, 2], [1, 3]])
        gathered = full(0, 2)
        dist.all_gather_into_tensor(gathered, full(rank, 1), group=half)
        assert gathered.tolist() == [rank % 2, rank % 2 + 2]
        if rank != 1:
            if rank == 3:
                time.sleep(0.1)  # So that the others have to wait for the new communicator.
            values = full(rank)
            dist.all_reduce(values, group=dist.shrink_group([1]))
            assert values.tolist() == [5] * 4


def test_two_ranks_on_one_card_are_refused(on_ranks):
    @on_ranks(2)
    def _(rank, store):
        with pytest.raises(RuntimeError, match="Multiple Ranks are using the same GPU"):
            join(rank, store, card=0)


def test_ranks_that_pose_as_hosts_share_a_card(on_ranks):
    @on_ranks(2)
    def _(rank, store):
        os.environ["NCCL_HOSTID"] = f"host-{rank}"
        join(rank, store, card=0)
        dist.all_reduce(values := full(1))
        assert values.tolist() == [2] * 4


SUCCESS, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS = 0, 4, 5, 6, 7


class Communicator:
    """NCCL called directly, for what torch's backends hide or handle in different ways."""

    def __init__(self, rank, store, blocking=True):
        class UniqueId(ctypes.Structure):
            _fields_ = (("bytes", ctypes.c_byte * 128),)

        self.nccl, self.handle = ctypes.CDLL(None), ctypes.c_void_p()
        torch.cuda.set_device(rank)
        self.values = full(1)
        if rank == 0:
            self.nccl.ncclGetUniqueId(ctypes.byref(made := UniqueId()))
            store.set("id", bytes(made))
        unique = UniqueId.from_buffer_copy(store.get("id"))
        config = (ctypes.c_int * 64)(0, 0, 0, 0, blocking)  # After a size, a magic and a version.
        size = int(os.environ["WORLD_SIZE"])
        self.nccl.ncclCommInitRankConfig(ctypes.byref(self.handle), size, unique, rank, config)

    def all_reduce(self):
        data, count = ctypes.c_void_p(self.values.data_ptr()), ctypes.c_size_t(4)
        float32, add = 7, 0
        return self.nccl.ncclAllReduce(data, data, count, float32, add, self.handle, None)

    def state(self):
        self.nccl.ncclCommGetAsyncError(self.handle, ctypes.byref(state := ctypes.c_int()))
        return state.value

    def wait_while(self, state):
        while self.state() == state:
            time.sleep(0.01)


@pytest.mark.parametrize("hosts", [1, 3])
def test_a_dead_peer_is_an_error_only_between_hosts(on_ranks, hosts):
    @on_ranks(3)
    def _(rank, store):
        os.environ["NCCL_HOSTID"] = str(rank % hosts)
        comm = Communicator(rank, store)
        comm.all_reduce()
        torch.cuda.synchronize()
        if rank == 2:
            parent = os.getpid()
            if os.fork() == 0:  # As a data loader's worker would, it outlives the rank.
                while os.getppid() == parent:
                    time.sleep(0.01)
                store.set("dead", "")
                store.wait(["checked 0", "checked 1"])
            os.kill(os.getpid(), signal.SIGKILL)
        store.wait(["dead"])
        comm.all_reduce()
        if hosts > 1:
            comm.wait_while(SUCCESS)
        time.sleep(0.1)
        assert comm.state() == (REMOTE_ERROR if hosts > 1 else SUCCESS)
        assert not torch.cuda.current_stream().query()
        store.set(f"checked {rank}", "")
        store.wait(["checked 0", "checked 1"])


def test_calls_are_refused_until_a_non_blocking_start_has_ended(on_ranks):
    @on_ranks(2)
    def _(rank, store):
        if rank == 1:
            store.wait(["refused"])
        comm = Communicator(rank, store, blocking=False)
        if rank == 0:
            assert (comm.state(), comm.all_reduce()) == (IN_PROGRESS, INVALID_ARGUMENT)
            store.set("refused", "")
        comm.wait_while(IN_PROGRESS)
        comm.all_reduce()
        comm.wait_while(IN_PROGRESS)
        assert comm.values.tolist() == [2] * 4


def test_shrinking_and_revoking_end_pending_kernels_and_keep_the_parent(on_ranks):
    @on_ranks(2)
    def _(rank, store):
        comm = Communicator(rank, store)
        comm.all_reduce()
        torch.cuda.synchronize()
        if rank == 1:
            return
        comm.all_reduce()
        excluded, child, abort_first = (ctypes.c_int * 1)(1), ctypes.byref(ctypes.c_void_p()), 1
        shrunk = comm.nccl.ncclCommShrink(comm.handle, excluded, 1, child, None, abort_first)
        assert (shrunk, torch.cuda.current_stream().query()) == (SUCCESS, True)

        assert comm.all_reduce() == SUCCESS
        assert not torch.cuda.current_stream().query()
        assert comm.nccl.ncclCommRevoke(comm.handle, 0) == SUCCESS
        torch.cuda.synchronize()
        assert comm.all_reduce() == INVALID_USAGE
        assert comm.nccl.ncclCommDestroy(comm.handle) == SUCCESS


def test_a_call_that_torch_links_and_we_lack_is_refused_by_name(on_a_card):
    @on_a_card
    def _():
        nccl = ctypes.CDLL(None)
        nccl.ncclGetLastError.restype = ctypes.c_char_p
        assert nccl.ncclCommWindowRegister() == INVALID_USAGE
        assert b"do not support ncclCommWindowRegister" in nccl.ncclGetLastError(None)


@pytest.mark.skipif(USES_NCCL2, reason="nccl2 has another watchdog and flight recorder")
def test_the_watchdog_and_the_flight_recorder_see_a_stuck_collective(on_ranks):
    @on_ranks(2, TORCH_FR_BUFFER_SIZE="100", **NO_WATCHDOG_ACTION)
    def _(rank, store):
        join(rank, store)
        connect(rank)
        if rank == 0:
            backend = dist.group.WORLD._get_backend(torch.device("cuda"))
            backend._set_default_timeout(timedelta(seconds=0.2))
            outcome = dist.all_reduce(full(1), async_op=True).get_future_result().wait()
            assert outcome == torch._C._distributed_c10d.WorkResult.TIMEOUT.value
            entries = json.loads(torch._C._distributed_c10d._dump_nccl_trace_json())["entries"]
            states = [e["state"] for e in entries if e["profiling_name"] == "nccl:all_reduce"]
            assert states == ["completed", "scheduled"]


def test_32_ranks_and_many_communicators_need_few_files(on_ranks):
    @on_ranks(32)
    def _(rank, store):
        join(rank, store)
        out = full(0, 32)
        dist.all_to_all_single(out, full(rank, 32))
        assert out.tolist() == list(range(32))
        dist.barrier()
        files = psutil.Process().num_fds()
        for _ in range(3):
            dist.all_reduce(out, group=dist.new_group())
        assert out[1].item() == 32**3
        assert psutil.Process().num_fds() <= files + 3


def test_one_process_with_several_cards(on_a_card):
    @on_a_card
    def _():
        layer = torch.nn.Linear(3, 2).cuda()
        batch = torch.randn(6, 3, device="cuda")
        (expected,) = torch.autograd.grad(layer(batch).square().sum(), layer.weight)
        torch.nn.DataParallel(layer)(batch).square().sum().backward()
        torch.testing.assert_close(layer.weight.grad, expected)
