"""Recording changes nothing that a program does, and the recorder's own errors stay its own."""

import ctypes
import os
import signal
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from pytest_distrepro import DistReproError, _virtual
from pytest_distrepro._launch.forkserver.messages import Job
from pytest_distrepro._launch.launcher import Launcher
from pytest_distrepro._model.errors import InputError
from pytest_distrepro._model.spec import WorldSpec
from pytest_distrepro._rank.bodies import Call

needs_virtual_gpus = pytest.mark.skipif(bool(_virtual.obstacle()), reason=str(_virtual.obstacle()))


def run(launcher, function, ranks=2, backend="gloo", **options):
    spec = WorldSpec(ranks, backend, virtual=backend == "nccl", **{"timeout": 60, **options})
    return launcher.run(spec, Job(Call.of(function)))


def assert_passes(outcome):
    assert [verdict.message for verdict in outcome.verdicts] == []


def recorder():
    from pytest_distrepro._record import hooks

    return hooks._recorder


@needs_virtual_gpus
def test_no_python_runs_inside_torchs_cuda_calls(launcher):
    def program():
        ones = torch.ones(4, device="cuda", requires_grad=True)
        dist.all_reduce(ones.detach())
        with pytest.raises(torch.OutOfMemoryError):
            (ones + 1) * torch.empty(1 << 40, device="cuda")  # The sum is freed while that flies.
        checkpoint(lambda x: (x + 1).sin() * 2 + 3, ones, use_reentrant=False).sum().backward()

        stream, event, calls = torch.Stream("cuda"), torch.Event("cuda"), []
        sys.setprofile(lambda frame, what, _: what == "call" and calls.append(frame.f_code))
        torch.empty(1 << 20, device="cuda")
        event.record(stream)
        stream.wait_event(event)
        stream.synchronize()
        sys.setprofile(None)
        assert calls == []

    assert_passes(run(launcher, program, 1, "nccl"))


@needs_virtual_gpus
def test_a_rank_may_hide_all_cards_but_its_own(launcher):
    def program():
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LOCAL_RANK"]
        torch.cuda.set_device(0)
        dist.init_process_group("nccl")
        dist.all_reduce(torch.ones(1, device="cuda"))

    assert_passes(run(launcher, program, 2, "nccl", init=False))


@needs_virtual_gpus
def test_a_hang_is_still_reported_without_a_c_compiler(monkeypatch):
    def program():
        dist.all_reduce(total := torch.ones(1, device="cuda"))
        if dist.get_rank() == 0:
            dist.all_reduce(total)
            total.item()
        threading.Event().wait(600)

    monkeypatch.setenv("PYTHONHASHSEED", "0")
    monkeypatch.setenv("CC", "no-such-compiler")
    with Launcher() as launcher:
        (verdict,) = run(launcher, program, 2, "nccl", timeout=5).verdicts
    assert (verdict.kind, verdict.culprits) == ("stall", (1,))
    assert "because there is no C compiler `no-such-compiler`" in " ".join(verdict.message.split())


@pytest.mark.parametrize("broken", ["sites.at", "waiting.track_new_work", "lifetimes.finish"])
def test_an_error_of_the_recorders_fails_the_test_and_not_the_program(broken, launcher):
    def program():
        if dist.get_rank() == 1:  # An injected fault in the recorder.
            part, name = broken.split(".")
            setattr(getattr(recorder(), part), name, lambda *_: 1 / 0)
        for _ in range(2):
            dist.all_reduce(total := torch.ones(1))
        return total.item()

    outcome = run(launcher, program)
    (verdict,) = outcome.errors
    assert verdict.kind == "not_checked"
    assert "on rank 1, the recorder failed (ZeroDivisionError" in verdict.headline
    assert len(outcome.noted("value")) == 2


def test_a_signal_handlers_exception_reaches_the_program(launcher):
    def program():
        def expire(number, frame):
            raise TimeoutError

        signal.signal(signal.SIGALRM, expire)
        recorder().sites.at = lambda _: signal.raise_signal(signal.SIGALRM)
        with pytest.raises(TimeoutError):
            dist.barrier()
        dist.barrier()

    (verdict,) = run(launcher, program, 1).verdicts
    assert "a signal handler raised TimeoutError" in verdict.headline


def test_a_torch_that_lacks_a_private_name_checks_nothing(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "from torch.distributed import distributed_c10d\ndel distributed_c10d._check_p2p_op_list\n"
    )
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    expected = "nothing was checked: the recorder cannot run on this torch .*_check_p2p_op_list"
    with Launcher() as launcher, pytest.raises(InputError, match=expected):
        run(launcher, dist.barrier, env={"PYTHONPATH": str(tmp_path)})


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can signal one thread")
def test_taking_stacks_cuts_no_system_call_short(dist_run):
    def keep_the_gil():
        dist.barrier()
        ctypes.PyDLL(None).sleep(600)
        os._exit(3)

    with pytest.raises(DistReproError) as raised:
        dist_run(keep_the_gil, ranks=1, timeout=1)
    assert raised.value.kind == "stall"
    assert "keep_the_gil" in str(raised.value)
