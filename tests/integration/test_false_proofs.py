"""Programs that look deadlocked or mismatched from their records, and are not."""

import os
import subprocess
import sys
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from test_no_harm import assert_passes, needs_virtual_gpus, recorder, run
from torch.utils.data import DataLoader

from pytest_distrepro._torch_private import recording as private

SETS_A_KEY = """
import sys, torch.distributed as dist
dist.TCPStore("127.0.0.1", int(sys.argv[1])).set("ready", "1")
"""


def launchers_store():
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


def own_store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


@pytest.mark.parametrize("make_store", [own_store, launchers_store])
def test_a_helper_process_may_set_a_key(make_store, launcher):
    def program():
        if dist.get_rank() == 0:
            store = make_store()
            helper = [sys.executable, "-c", SETS_A_KEY, str(store.port)]
            subprocess.run(["sh", "-c", '"$@" &', "sh", *helper], check=True)
            store.get("ready")
        dist.barrier()

    assert_passes(run(launcher, program))


def test_a_key_that_an_outsider_could_set_is_only_suspected(launcher):
    def program():
        if dist.get_rank() == 0:
            own_store().get("ready")
        dist.barrier()

    (verdict,) = run(launcher, program, timeout=2).verdicts
    assert (verdict.kind, verdict.proven) == ("stall", False)
    assert "key 'ready', which no rank has set" in verdict.headline


def test_a_key_under_another_prefix_is_another_key(launcher):
    def program():
        store = dist.PrefixStore(f"stage {dist.get_rank()}", launchers_store())
        if dist.get_rank() == 0:
            store.set("ready", "")
        else:
            store.get("ready")
        dist.barrier()

    (verdict,) = run(launcher, program).verdicts
    assert verdict.proven
    assert "key 'ready', which no rank can still set" in verdict.headline


def load_slowly():
    next(iter(DataLoader([600], collate_fn=lambda s: time.sleep(*s), num_workers=1, timeout=0.1)))


def wait_on_own_store():
    own_store().wait(["never"], timedelta(seconds=0.1))


@pytest.mark.parametrize("times_out", [load_slowly, wait_on_own_store])
def test_a_timeout_that_waited_for_no_peer_is_the_root_cause(times_out, launcher):
    def program():
        if dist.get_rank() == 1:
            times_out()
        dist.barrier()

    verdict = run(launcher, program).verdicts[0]
    assert (verdict.kind, verdict.culprits) == ("rank_error", (1,))
    assert "time" in verdict.headline


def test_the_error_of_a_rank_that_gave_up_on_a_peer_is_shown(launcher):
    def program():
        group = dist.new_group()
        if dist.get_rank() == 0:
            group.set_timeout(timedelta(seconds=0.2))
            dist.all_reduce(torch.ones(1), group=group)
        time.sleep(600)

    message = " ".join(run(launcher, program, timeout=5).verdicts[0].message.split())
    assert "The wait of rank 0 ended in RuntimeError" in message
    assert "Timed out waiting 200ms" in message


def test_calls_on_a_backend_are_counted(launcher):
    def program():
        backend, ones = dist.group.WORLD._get_backend(torch.device("cpu")), torch.ones(8)
        if dist.get_rank() == 0:
            backend.allreduce([ones]).wait()
            backend.send([ones], 1, 0).wait()
        else:
            dist.all_reduce(ones)
            dist.recv(ones, 0)
        dist.all_reduce(torch.ones(1))

    assert_passes(run(launcher, program))


@needs_virtual_gpus
def test_a_captured_call_is_counted_at_each_replay(launcher):
    """Virtual GPUs have no graphs, so the capture is imitated around the recorder's hooks."""

    def program():
        graphs, graph, ones = recorder().graphs, partial(int), torch.ones(8, device="cuda")
        is_capturing, private.is_capturing = private.is_capturing, lambda: True
        graphs.begin_capture(id, graph)
        dist.all_reduce(ones)
        graphs.end_capture(id, graph)
        private.is_capturing = is_capturing
        dist.broadcast(ones, 0)
        for _ in range(2):
            graphs.replay(id, graph)

    outcome = run(launcher, program, 2, "nccl")
    assert_passes(outcome)
    ops = [record.op for record in outcome.run.ranks[0].records]
    assert ops == ["broadcast", "all_reduce", "all_reduce"]


@needs_virtual_gpus
def test_a_capture_whose_replays_cannot_be_seen_is_not_judged(launcher):
    def program():
        private.is_capturing = lambda: True  # Imitates a capture that an extension has begun.
        dist.all_reduce(torch.ones(8, device="cuda"))

    (verdict,) = run(launcher, program, 2, "nccl").verdicts
    assert verdict.kind == "not_checked"
    assert "captured without torch.cuda.CUDAGraph" in verdict.headline
