"""Verdicts under NCCL's semantics, from real runs of torch's NCCL path on virtual GPUs."""

import _ctypes
import ctypes
import os
import queue
import shutil
import subprocess
import threading
from datetime import timedelta

import gpu_programs
import pytest
import torch
import torch.distributed as dist
from gpu_programs import connected_group, ones
from programs import marked_lines

from pytest_distrepro import _virtual, faults
from pytest_distrepro._launch.forkserver.messages import Job
from pytest_distrepro._model.errors import InputError
from pytest_distrepro._model.spec import WorldSpec
from pytest_distrepro._postmortem.diagnosis import explain
from pytest_distrepro._postmortem.reading import read_runs
from pytest_distrepro._rank.bodies import Call

pytestmark = pytest.mark.skipif(bool(_virtual.obstacle()), reason=str(_virtual.obstacle()))


# As NCCL's proxy thread does while a call is open on the network.
SPINNER = b"""#include <pthread.h>
#include <sched.h>
static void* spin(void* unused) { for (;;) sched_yield(); }
void start(void) { pthread_t thread; pthread_create(&thread, 0, spin, 0); }"""

# A sample of what differs on nccl2: its communicators, its events and its watchdog.
ON_NCCL2 = ("large_sends_first", "hang_after_a_batch", "destroyed_before_and_after_a_barrier")
opts_in_to_nccl2 = pytest.mark.skipif(
    not torch.__version__.startswith("2.14."), reason="only torch 2.14 has nccl2 as an option"
)
NCCL2 = {"TORCH_DIST_USE_NCCL2": "1"}


@pytest.fixture
def run(launcher):
    def run(function, ranks=2, **options):
        if function in gpu_programs.NEEDS_LAZY_GROUPS and torch.__version__ >= "2.15":
            pytest.skip("this torch sets up every group as it is made")
        init = function not in gpu_programs.OWN_INIT
        spec = WorldSpec(ranks, "nccl", init=init, virtual=True, **{"timeout": 60, **options})
        return launcher.run(spec, Job(Call.of(lambda: function(int(os.environ["RANK"])))))

    return run


def verdicts_from_dumps(run, folder):
    for log in run.ranks:
        (folder / f"rank_{log.rank}.json").write_text(log.files["flight_recorder.json"])
    try:
        return [verdict for _, dumped in read_runs([folder]) for verdict in explain(dumped)]
    except InputError:  # No call had got as far as the flight recorder.
        return []


def assert_is_diagnosed(bug, verdict):
    assert (verdict.kind, list(verdict.culprits)) == (bug.kind, bug.culprits), verdict.message
    assert verdict.proven
    assert bug.says in " ".join(verdict.message.split())
    shown = {frame.line for site in verdict.sites for frame in site.stack}
    assert marked_lines(bug.function) <= shown, verdict.message


@pytest.mark.parametrize("name", gpu_programs.BUGS)
def test_bug(name, run, tmp_path):
    bug = gpu_programs.BUGS[name]
    outcome = run(bug.function, bug.ranks)
    assert_is_diagnosed(bug, outcome.verdicts[0])

    # torch's own dumps say less. What they do say must not contradict the live verdict.
    for from_dumps in verdicts_from_dumps(outcome.run, tmp_path):
        assert not from_dumps.proven or from_dumps.kind != "transport_stall", from_dumps.message
        if bug.culprits:
            assert set(from_dumps.culprits) <= set(bug.culprits), from_dumps.message


@pytest.mark.parametrize("name", gpu_programs.HEALTHY)
def test_healthy(name, run):
    outcome = run(gpu_programs.HEALTHY[name].function, 3)
    assert [verdict.message for verdict in outcome.verdicts] == []
    assert outcome.run.ranks[0].records


@opts_in_to_nccl2
@pytest.mark.parametrize("name", ON_NCCL2)
def test_bug_on_nccl2(name, run):
    bug = gpu_programs.BUGS[name]
    outcome = run(bug.function, bug.ranks, env=NCCL2)
    assert outcome.run.groups["default"].nccl == "nccl2"
    assert_is_diagnosed(bug, outcome.verdicts[0])


@opts_in_to_nccl2
def test_a_first_transfer_on_nccl2_needs_the_whole_group(run):
    def transfer(rank):
        if rank < 2:
            (dist.recv if rank else dist.send)(ones(), 1 - rank)

    (verdict,) = run(transfer, 3, env=NCCL2).verdicts
    assert (verdict.kind, verdict.culprits, verdict.proven) == ("missing_rank", (2,), True)


def test_a_spinning_proxy_and_an_idle_prefetcher_do_not_stop_a_proof(run, tmp_path):
    library = tmp_path / "spinner.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=SPINNER, check=True)

    def crossed(rank):
        groups = connected_group(), connected_group()
        threading.Thread(target=lambda: queue.Queue().get(), daemon=True).start()
        ctypes.CDLL(str(library)).start()
        dist.all_reduce(total := ones(), group=groups[rank])
        total.tolist()

    verdict = run(crossed).verdicts[0]
    assert (verdict.kind, verdict.proven) == ("group_cycle", True)


def test_a_cycle_through_a_full_launch_queue_is_suspected(run):
    def launches(rank):
        host, group = dist.new_group(backend="gloo"), connected_group()
        if rank == 0:
            dist.all_reduce(total := ones(), group=group)
            for _ in range(5000):
                total.add_(1)
        dist.barrier(host)

    verdict = run(launches, timeout=3).verdicts[0]
    assert not verdict.proven
    assert verdict.headline.startswith("ranks 0-1 wait for each other in different groups")


@pytest.mark.parametrize("timing", ["0", "1"])
def test_the_network_is_not_blamed_for_a_call_behind_another_kernel(run, timing):
    def busy(rank):
        os.environ["TORCH_NCCL_ENABLE_TIMING"] = timing
        group = connected_group()
        if rank == 1:
            torch.cuda._sleep(10**12)
        dist.all_reduce(total := ones(), group=group)
        total.tolist()

    outcome = run(busy, timeout=3)
    verdict = outcome.verdicts[0]
    assert (verdict.kind, verdict.proven) == ("stall", False)
    knows_starts = timing == "1" or outcome.run.groups["default"].nccl == "nccl2"
    assert verdict.culprits == ((1,) if knows_starts else ()), verdict.message


def test_a_call_that_torch_timed_out_is_still_unfinished(run):
    def with_a_short_timeout(rank):
        group = dist.new_group(timeout=timedelta(seconds=0.5))
        for count in (1, 2):
            dist.all_reduce(ones(count), group=group)

    outcome = run(with_a_short_timeout, timeout=4, faults=(faults.stall(ranks=1, numel=2),))
    assert outcome.run.ranks[0].unfinished == (1,)
    assert outcome.verdicts[0].kind == "transport_stall"


def test_stacks_arrive_though_the_flight_recorder_blocks(run):
    def blocked(rank):
        from pytest_distrepro._torch_private import nccl

        nccl.flight_recorder = lambda backend: threading.Event().wait()
        dist.all_reduce(ones())
        threading.Event().wait(600)

    outcome = run(blocked, timeout=2)
    assert outcome.verdicts[0].kind == "stall"
    assert [log.threads[0].stack[-1].function for log in outcome.run.ranks] == ["blocked"] * 2


def test_a_plugin_is_reported_though_it_is_unloaded_with_the_group(run, tmp_path):
    plugin = shutil.copy(_ctypes.__file__, tmp_path / "libnccl-net.so")  # Any library will do.

    def with_a_plugin(rank):
        loaded = ctypes.CDLL(str(plugin))
        dist.all_reduce(ones())
        dist.destroy_process_group()
        _ctypes.dlclose(loaded._handle)

    assert run(with_a_plugin).run.environment["plugin"] == str(plugin)
