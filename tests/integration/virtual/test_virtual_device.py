"""The card: where the host waits, and that what cannot be done never passes in silence."""

import ctypes
import os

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


def test_a_kernel_launched_through_ctypes_fails_the_next_operator(on_a_card):
    @on_a_card
    def _():
        values = torch.ones(1, device="cuda")
        ctypes.CDLL(None).cudaLaunchKernel(*[None] * 8)
        with pytest.raises(RuntimeError, match="do not support the CUDA kernel without a name"):
            values + 1


def test_the_card_has_the_size_that_was_asked_for(on_ranks):
    @on_ranks(1, DISTREPRO_VIRTUAL_GPU_BYTES=str(64 << 20))
    def _(rank, store):
        kept = torch.empty(40 << 20, dtype=torch.uint8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError, match=r"total capacity of 64\.00 MiB"):
            kept.clone()


def test_the_peak_outlasts_a_reset_and_leaves_out_the_scores_of_attention(on_a_card):
    @on_a_card
    def _():
        from pytest_distrepro._record.gpu.virtual_cards import peak_bytes

        heads = torch.ones(1, 1, 1024, 8, device="cuda", dtype=torch.bfloat16)
        heads.mT @ heads  # The first product allocates cuBLAS's workspace.
        before, earlier_peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
        peak = torch.cuda.max_memory_allocated()
        workspace = earlier_peak - before  # torch 2.16 allocates it anew for each product.
        assert heads.nbytes <= peak - before < workspace + 2 * heads.nbytes
        torch.cuda.reset_peak_memory_stats()
        torch.ones(1, device="cuda")
        assert peak <= peak_bytes() <= max(peak, earlier_peak)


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
