"""The card: where the host waits, and that what cannot be done never passes in silence."""

import ctypes
import os
import subprocess
import sys

import pytest
import torch

FOR_EVER = 10**13  # Cycles.


def test_the_host_runs_ahead_of_a_busy_stream(on_a_card):
    @on_a_card
    def _():
        layers = torch.nn.Sequential(
            torch.nn.Embedding(9, 8),
            torch.nn.Conv1d(4, 4, 1),
            torch.nn.RMSNorm(8),
            torch.nn.Dropout(),
        ).cuda()
        optimizer = torch.optim.AdamW(layers.parameters(), fused=True)
        pinned = torch.ones(2, 4, dtype=torch.long).pin_memory()
        torch.cuda._sleep(FOR_EVER)
        with torch.autocast("cuda", torch.bfloat16):
            heads = layers(pinned.cuda(non_blocking=True)).unsqueeze(0)
            out = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, None, 0.1)
        out.sum().backward()
        torch.nn.utils.clip_grad_norm_(layers.parameters(), 1)
        optimizer.step()
        out.to("cpu", non_blocking=True)
        torch.ones(1 << 14).cuda(non_blocking=True)
        assert not torch.cuda.current_stream().query()

        with torch.cuda.stream(torch.cuda.Stream()):
            assert torch.ones(3, device="cuda").sum().item() == 3
        assert torch.ones(3, device="cuda:1").sum().item() == 3


def test_calls_that_need_values_wait_for_the_stream(on_a_card):
    @on_a_card
    def _():
        values = torch.zeros(3, device="cuda")
        for call in (
            lambda: values[0].item(),
            values.tolist,
            values.cpu,
            values.nonzero,
            values.unique,
            lambda: values[values > 0],
            lambda: values.equal(values + 1),
            lambda: torch.ones(1).cuda(),
            lambda: torch.ones(1 << 15).cuda(non_blocking=True),  # Pageable, and over 64 KiB.
            torch.cuda.synchronize,
        ):
            torch.cuda._sleep(20_000_000)
            call()
            assert torch.cuda.current_stream().query(), call


def test_events_order_streams_and_nothing_else_does(on_a_card):
    @on_a_card
    def _():
        values = torch.zeros(1, device="cuda")
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            start.record()
            torch.cuda._sleep(50_000_000)
            values += 1
            end.record()
            torch.cuda._sleep(FOR_EVER)
            values += 1
        end.wait()
        assert values.item() == 1
        assert start.elapsed_time(end) >= 50


def test_copies_between_cards_and_torchs_own_checks(on_a_card):
    @on_a_card
    def _():
        first = torch.arange(6, device="cuda:0").view(2, 3)
        second = first.T.to("cuda:1", torch.bfloat16)
        assert second.tolist() == [[0, 3], [1, 4], [2, 5]]
        for elsewhere in (second.T, first.cpu()):
            with pytest.raises(RuntimeError, match="same device"):
                first + elsewhere
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1 << 40, device="cuda")
        with pytest.raises(RuntimeError, match="invalid device ordinal"):
            torch.cuda.set_device(2)


def test_visible_devices_choose_among_the_cards(on_ranks):
    @on_ranks(1, DISTREPRO_VIRTUAL_GPUS="4", CUDA_VISIBLE_DEVICES="3,1,7,0")
    def _(rank, store):
        assert torch.cuda.device_count() == 2
        listed = torch.cuda._raw_device_uuid_nvml()
        seen = [f"GPU-{torch.cuda.get_device_properties(device).uuid}" for device in range(2)]
        assert seen == [listed[3], listed[1]]


def test_expandable_segments(on_ranks):
    @on_ranks(1)
    def _(rank, store):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        for count in (10, 8_000_000):
            assert torch.ones(count, device="cuda").sum().item() == count
            assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
            torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        assert free == total


def test_a_forked_child_cannot_use_a_started_card(on_a_card):
    @on_a_card
    def _():
        torch.ones(1, device="cuda")
        if not (child := os.fork()):
            os._exit(ctypes.CDLL(None).cudaDeviceSynchronize())
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3  # An initialisation error.


def test_a_failed_kernel_is_raised_at_every_later_sync(on_a_card):
    @on_a_card
    def _():
        values = torch.ones(3, device="cuda")
        beyond = values[torch.full((1,), 7, device="cuda")]
        for sync in (beyond.item, torch.cuda.synchronize, values.cpu, values.nonzero):
            with pytest.raises(RuntimeError, match=r"aten::index failed on a virtual GPU: index 7"):
                sync()


def test_what_is_not_supported_raises_at_once_and_harms_nothing(on_a_card):
    @on_a_card
    def _():
        values = torch.ones(16, 16, device="cuda")
        jitted = torch.cuda.jiterator._create_jit_fn("template <class T> T f(T x) { return x; }")
        refused = {
            "CUDA graphs": torch.cuda.CUDAGraph,
            "between processes": values.untyped_storage()._share_cuda_,
            "_masked_scale, which has no CPU kernel": lambda: torch._masked_scale(
                values, values.byte(), 2
            ),
            "this call of the CUDA driver": lambda: jitted(values),
        }
        if "c10d::check_for_nan" in torch._C._dispatch_get_all_op_names():  # Not in torch 2.11.
            refused["the CUDA kernel .*checkForNaN"] = lambda: torch.ops.c10d.check_for_nan(values)
        for thing, call in refused.items():
            with pytest.raises(RuntimeError, match=f"Virtual GPUs do not support .*{thing}"):
                call()
        assert values.sum().item() == 256


def test_triton_is_refused(on_a_card):
    pytest.importorskip("triton")

    @on_a_card
    def _():
        from triton.language.standard import sigmoid

        with pytest.raises(RuntimeError, match=r"Triton kernels, such as .*sigmoid"):
            sigmoid[(1,)](torch.ones(1, device="cuda"))


INTERPRETED = """
import pytest, torch, triton
import triton.language as tl
from triton.language.extra import libdevice

@triton.jit
def apply(values, function: tl.constexpr):
    places = values + tl.arange(0, 4)
    tl.store(places, function(tl.load(places)) + function(tl.load(values)))

values = torch.arange(1.0, 5.0, device="cuda")
expected = values.expm1() + values[0].expm1()
apply[(1,)](values, libdevice.expm1)
torch.testing.assert_close(values, expected)
with pytest.raises(Exception, match="do not support Triton's libdevice.erfcx"):
    apply[(1,)](values, libdevice.erfcx)
"""


def test_interpreted_triton_computes_or_says_what_it_cannot(environment_with, tmp_path):
    pytest.importorskip("triton")
    (script := tmp_path / "kernel.py").write_text(INTERPRETED)
    environment = environment_with(1, TRITON_INTERPRET="1")
    subprocess.run([sys.executable, script], env=environment, check=True, timeout=120)


def test_the_drivers_names_all_lead_to_the_virtual_one(on_a_card):
    @on_a_card
    def _():
        ours = ctypes.cast(ctypes.CDLL(None).cuInit, ctypes.c_void_p).value
        for name in ("libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1"):
            assert ctypes.cast(ctypes.CDLL(name).cuInit, ctypes.c_void_p).value == ours
        nvidias_runtime = ctypes.CDLL("libcudart.so.13")
        assert nvidias_runtime.cudaGetDeviceCount(ctypes.byref(ctypes.c_int())) != 0


def test_compile_runs_without_inductor_and_says_so_once(on_a_card):
    @on_a_card
    def _():
        import logging.handlers

        notices = logging.handlers.BufferingHandler(9)
        logging.getLogger("distrepro_virtual").addHandler(notices)
        values = torch.tensor([1.0, 2.0], device="cuda", requires_grad=True)
        square = torch.compile(lambda x: x * x, mode="reduce-overhead")
        torch.compile(lambda x: x.sum())(square(values)).backward()
        assert values.grad.tolist() == [2, 4]
        assert ["without Inductor" in notice.msg for notice in notices.buffer] == [True]
