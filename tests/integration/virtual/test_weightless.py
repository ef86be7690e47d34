"""A weightless process: what it skips, what it still computes, and what it leaves on disk."""

import copy
import os
import runpy
import shutil
import subprocess
import sys

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

SIDE = 1 << 14  # A matrix of float32 with this side has 1 GiB.
LARGE = 1 << 17


@pytest.fixture
def template(weightless_template):
    return weightless_template


def resident_mib():
    return psutil.Process().memory_info().rss >> 20


def join(rank, store):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=2)


def test_a_large_model_is_built_moved_and_trained_in_no_memory(on_ranks):
    @on_ranks(2)
    def _(rank, store):
        join(rank, store)
        before = resident_mib()
        model = nn.Sequential(nn.Embedding(SIDE, SIDE), nn.Dropout(), nn.Linear(SIDE, SIDE))
        joined = torch.cat([model[0].weight, model[2].weight]).bfloat16() * 2
        assert joined.shape == (2 * SIDE, SIDE)
        model = nn.parallel.DistributedDataParallel(model.cuda())
        optimizer = torch.optim.AdamW(model.parameters())
        tokens = torch.randint(SIDE, (4096,), device="cuda")
        for _ in range(2):
            logits = model(tokens)
            loss = nn.functional.cross_entropy(logits[tokens > 9], tokens[tokens > 9])
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        on_host = model.module[0].weight.cpu()
        assert loss.log().isfinite()
        assert norm.isfinite()
        assert torch.cuda.max_memory_allocated() > 8 << 30
        assert resident_mib() - before < 150
        assert on_host[0].isfinite().all()


def test_integers_masks_and_small_tensors_keep_their_values(on_a_card):
    @on_a_card
    def _():
        for device in ("cpu", "cuda"):
            numbers = torch.arange(4 * LARGE, device=device)
            assert (numbers % 2 == 0).sum().item() == 2 * LARGE
            assert copy.deepcopy(numbers).equal(numbers)
            small, large = torch.ones(3, device=device), torch.ones(LARGE, device=device)
            torch._foreach_mul_([large, small], [5, 2])
            assert small.tolist() == [2, 2, 2]
            assert torch._foreach_norm([large, small], 1)[1].item() == 6
        tokens = torch.arange(3 << 20)  # Its storage is copied as more than 16 MiB of bytes.
        assert copy.deepcopy(tokens.cuda()).cpu().share_memory_().equal(tokens)


def test_masks_and_bits_of_large_floats_are_right_and_take_no_memory(on_a_card):
    @on_a_card
    def _():
        before = resident_mib()
        weights = torch.ones(SIDE, SIDE, dtype=torch.bfloat16, device="cuda")
        outside = (weights < -1) | (weights > 1)
        low = (weights.view(torch.int32) << 16).view(torch.int16).int() & 0xFFFF
        assert resident_mib() - before < 100
        assert not outside.any()
        assert (low[:32] + 3).sum().item() == 3 * 32 * SIDE
        low[16, 5] = 1  # Now it is no longer all zeros.
        assert (low[:32] << 2).sum().item() == 4


def test_skipped_results_are_finite_in_memory_that_held_integers(on_a_card):
    @on_a_card
    def _():
        for make in (lambda: torch.ones(LARGE, device="cuda"), torch.ones(LARGE).cuda):
            torch.full((LARGE,), -1, dtype=torch.int32, device="cuda")  # These bits are NaN.
            result = make()
            assert result[:9].isfinite().all()
            assert result[-9:].isfinite().all()
            assert result.isfinite().all()
            assert not result.isnan().any()
        nn.init.trunc_normal_(result, std=0.01, a=-0.02, b=0.02)  # It draws until all are within.


def test_a_router_uses_every_expert_and_repeats_its_choice(on_a_card):
    @on_a_card
    def _():
        for tokens in (512, 8192):  # Its scores are small for the one, and large for the other.
            scores = torch.randn(tokens, 256, device="cuda") @ torch.randn(256, 16, device="cuda")
            experts = scores.softmax(1).topk(2).indices
            assert experts.flatten().bincount().min() > tokens / 32
            assert (experts[:, 0] != experts[:, 1]).all()
            assert scores.softmax(1).topk(2).indices.equal(experts)


def test_the_experts_of_a_layer_are_skipped_in_any_type(on_a_card):
    @on_a_card
    def _():
        before = resident_mib()
        ends = torch.tensor([SIDE // 2, SIDE], dtype=torch.int32, device="cuda")
        for dtype in (torch.float32, torch.bfloat16):
            tokens = torch.ones(SIDE, SIDE, dtype=dtype, device="cuda")
            experts = torch.ones(2, SIDE, SIDE, dtype=dtype, device="cuda")
            assert torch._grouped_mm(tokens, experts, offs=ends).shape == (SIDE, SIDE)
        assert resident_mib() - before < 100


SUM_OF_ROWS = """
import triton
import triton.language as tl

@triton.jit
def sum_of_rows(rows, scale, totals):
    total = totals + tl.program_id(0)
    tl.atomic_add(total, tl.load(rows) * tl.load(scale))
"""


def test_a_skipped_triton_kernel_gives_its_small_results_a_value(on_a_card, tmp_path):
    pytest.importorskip("triton")
    (source := tmp_path / "kernel.py").write_text(SUM_OF_ROWS)

    @on_a_card
    def _():
        rows = torch.ones(4, LARGE, device="cuda")
        scale, totals = torch.zeros(2, 4, device="cuda")
        runpy.run_path(source)["sum_of_rows"][(4,)](rows, scale, totals)
        assert (totals / totals).isfinite().all()
        assert not scale.any()


def test_large_messages_take_no_memory_and_the_others_arrive(on_ranks):
    @on_ranks(2)
    def _(rank, store):
        join(rank, store)
        before = resident_mib()
        whole = torch.ones(SIDE, SIDE, device="cuda")
        half = whole[: SIDE // 2].clone()
        dist.all_gather_into_tensor(whole, half)
        dist.all_gather_into_tensor(whole.view(torch.uint8), half.view(torch.uint8))
        dist.reduce_scatter_tensor(half, whole)
        dist.broadcast(whole, 1)
        dist.reduce(whole, 0)
        dist.all_to_all_single(whole, whole.clone())
        dist.send(half, 1) if rank == 0 else dist.recv(half, 0)
        counts = torch.ones(LARGE, dtype=torch.long, device="cuda")
        dist.all_reduce(counts)
        assert counts.sum().item() == 2 * LARGE
        assert resident_mib() - before < 100

        objects = [b"x" * (17 << 20) if rank == 0 else None]
        dist.broadcast_object_list(objects)
        assert objects == [b"x" * (17 << 20)]


def state():
    return {"weight": torch.ones(SIDE, SIDE, device="cuda"), "bias": torch.ones(3, device="cuda")}


def test_saved_files_are_small_and_load_only_in_a_weightless_run(on_a_card, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")

    @on_a_card
    def _():
        import torch.distributed.checkpoint as dcp
        from safetensors.torch import load_file, save_file

        for step in (1, 2):  # Its own files are no real checkpoints, so it overwrites them.
            saved = state() | {"step": torch.tensor([step])}
            torch.save(saved, tmp_path / "model.pt")
            save_file(saved, tmp_path / "model.safetensors")
            dcp.save(saved, checkpoint_id=tmp_path / "sharded", no_dist=True)
        sharded = state() | {"step": torch.tensor([0])}
        dcp.load(sharded, checkpoint_id=tmp_path / "sharded", no_dist=True)
        by_torch = torch.load(tmp_path / "model.pt", map_location="cpu")
        for loaded in (by_torch, load_file(tmp_path / "model.safetensors"), sharded):
            assert loaded["weight"].shape == (SIDE, SIDE)
            assert (loaded["bias"].tolist(), loaded["step"].item()) == ([1, 1, 1], 2)
        assert by_torch["weight"].is_cpu

    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 100_000
    with pytest.raises(Exception, match="saved_by_a_weightless_run"):
        torch.load(tmp_path / "model.pt")
    with pytest.raises(Exception, match="SAVED_BY_A_WEIGHTLESS_RUN"):
        safetensors.load_file(tmp_path / "model.safetensors")


def test_a_small_adapter_loads_only_in_a_weightless_run(on_a_card, tmp_path):
    @on_a_card
    def _():
        adapter = nn.Linear(4, 2).cuda()
        torch.save({"weight": adapter.weight, "tied": adapter.weight.data}, tmp_path / "adapter.pt")
        loaded = torch.load(tmp_path / "adapter.pt")
        assert loaded["weight"].equal(adapter.weight)
        assert loaded["weight"].data_ptr() == loaded["tied"].data_ptr()

    with pytest.raises(Exception, match="computed_by_a_weightless_run"):
        torch.load(tmp_path / "adapter.pt")


def test_a_real_checkpoint_loads_onto_a_card_in_no_memory(on_a_card, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    real = {"weight": torch.ones(1 << 24), "tokens": torch.arange(LARGE)}  # 64 MiB of weights.
    torch.save(real, tmp_path / "model.pt")
    safetensors.save_file(real, tmp_path / "model.safetensors")

    @on_a_card
    def _():
        from safetensors.torch import load_file

        before = resident_mib()
        by_torch = torch.load(tmp_path / "model.pt", map_location="cuda")
        by_safetensors = load_file(tmp_path / "model.safetensors", "cuda")
        assert resident_mib() - before < 48
        for loaded in (by_torch, by_safetensors):
            assert loaded["weight"].is_cuda
            assert loaded["tokens"].cpu().equal(torch.arange(LARGE))


def test_a_real_checkpoint_is_neither_replaced_nor_deleted(on_a_card, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    import torch.distributed.checkpoint as dcp

    real = {"weight": torch.ones(LARGE)}
    (folder := tmp_path / "step-1").mkdir()
    torch.save(real, folder / "weights")
    torch.save(real, folder / "model.pt")
    safetensors.save_file(real, folder / "model.safetensors")
    with pytest.warns(UserWarning):  # noqa: PT030  It says that there is no process group.
        dcp.save(real, checkpoint_id=folder / "sharded")
    (folder / "state.json").write_text("{}")
    (folder / "tokenizer.model").write_text("real")
    for path in folder.rglob("*"):
        os.utime(path, (0, 0))  # They were there before the ranks' template.

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before = contents()

    @on_a_card
    def _():
        import torch.distributed.checkpoint as dcp
        from safetensors.torch import save_file

        torch.save(state(), folder / "model.pt")
        with (folder / "weights").open("wb") as file:
            torch.save(state(), file)
            os.fsync(file.fileno())
        torch.save(state(), folder / "new.tmp")
        (folder / "new.tmp").replace(folder / "model.pt")
        save_file(state(), folder / "model.safetensors")
        dcp.save(state(), checkpoint_id=folder / "sharded", no_dist=True)
        (folder / "state.json").write_text("[]")
        shutil.rmtree(folder)
        assert torch.load(folder / "model.pt", map_location="cuda")["weight"].shape == (LARGE,)

    assert contents() == before


def test_a_process_that_never_imports_torch_keeps_checkpoints_too(environment_with, tmp_path):
    (tmp_path / "model.pt").write_text("real")
    (tmp_path / "run.log").write_text("old")
    program = "import os; os.remove('model.pt'); open('run.log', 'w').write('new')"
    environment = environment_with(1, weightless=True)
    ran = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True
    )
    assert b"leaves the real checkpoint" in ran.stderr
    assert {path.read_text() for path in tmp_path.iterdir()} == {"real", "new"}
