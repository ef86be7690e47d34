"""Values on a virtual GPU, against the CPU's in float32."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from folders import ROOT
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.utils.checkpoint import checkpoint

TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def results_and_gradients(function, inputs):
    inputs = [each.detach().requires_grad_(each.is_floating_point()) for each in inputs]
    result = function(*inputs)
    result = result[0] if isinstance(result, tuple) else result
    weights = torch.linspace(-1, 2, result.numel()).view(result.shape).to(result)
    leaves = [*inputs, *(function.parameters() if isinstance(function, nn.Module) else ())]
    return result, *torch.autograd.grad(result, [t for t in leaves if t.requires_grad], weights)


def assert_close(got, expected, dtype=torch.float32):
    for ours, theirs in zip(got, expected, strict=True):
        slack = TOLERANCES[dtype] * max(1, theirs.abs().max().item())
        torch.testing.assert_close(ours.cpu().to(theirs.dtype), theirs, rtol=0, atol=slack)


def to_card(tensor, dtype):
    return tensor.to("cuda", dtype) if tensor.is_floating_point() else tensor.cuda()


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_layers(on_a_card, dtype):
    @on_a_card
    def _():
        from torch.backends import cudnn

        cudnn.enabled = True
        torch.manual_seed(0)
        images, sequences = torch.randn(3, 4, 6, 8), torch.randn(3, 5, 8)
        tokens = torch.randint(9, (3, 4))
        for layer, batch in [
            (nn.Conv2d(4, 6, 3), images),
            (nn.Conv2d(4, 4, 3, groups=4), images),
            (nn.ConvTranspose2d(4, 2, 3), images),
            (nn.BatchNorm2d(4), images),
            (nn.BatchNorm2d(4).eval(), images),
            (nn.GroupNorm(2, 4), images),
            (nn.LayerNorm(8), sequences),
            (nn.RMSNorm(8, 1e-5), sequences),
            (nn.LogSigmoid(), sequences),
            (nn.LSTM(8, 4), sequences),
            (nn.GRU(8, 4), sequences),
            (nn.Embedding(9, 4), tokens),
            (nn.EmbeddingBag(9, 4, mode="sum"), tokens),
            (nn.EmbeddingBag(9, 4, mode="mean" if dtype is torch.bfloat16 else "max"), tokens),
            (nn.EmbeddingBag(9, 4, padding_idx=int(tokens[0, 0])), tokens),
            (nn.TransformerEncoderLayer(8, 1, 16, 0, "gelu"), sequences),
        ]:
            twin = copy.deepcopy(layer).to("cuda", dtype)
            got = results_and_gradients(twin, [to_card(batch, dtype)])
            assert got[0].dtype == dtype
            assert_close(got, results_and_gradients(layer, [batch]), dtype)
            assert_close(twin.buffers(), layer.buffers(), dtype)


@pytest.mark.parametrize("backend", ["FLASH", "EFFICIENT", "CUDNN"])
def test_fused_attention(on_a_card, backend):
    @on_a_card
    def _():
        from torch.nn.attention import SDPBackend, sdpa_kernel

        torch.manual_seed(0)
        query, key, value = torch.randn(3, 2, 4, 6, 8)
        cases = [
            ({}, [query, key[:, :, :5], value[:, :, :5]]),
            ({"is_causal": True, "scale": 0.2}, [query, key, value]),
        ]
        if backend == "EFFICIENT":
            cases.append(({}, [query, key, value, torch.randn(6, 6)]))
            cases.append(({}, [query, key, value, torch.ones(6, 6, dtype=torch.bool).tril(-1)]))
        else:
            cases.append(({"enable_gqa": True}, [query, key[:, :2], value[:, :2]]))
        for options, inputs in cases:
            expected = results_and_gradients(lambda *x, o=options: attention(*x, **o), inputs)
            inputs = [to_card(each, torch.float16) for each in inputs]
            with sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
                got = results_and_gradients(lambda *x, o=options: attention(*x, **o), inputs)
            assert_close(got, expected, torch.float16)

        # With these values the output is the weights after dropout, which backward must use too.
        ones = torch.ones(1, 1, 8, 8, device="cuda", dtype=torch.float16)
        identity = torch.eye(8).to(ones).view_as(ones).requires_grad_()
        with sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
            weights, again = (attention(ones, ones, identity, dropout_p=0.5) for _ in range(2))
        weights.backward(identity.detach())
        assert weights.unique().tolist() == [0, 0.25]
        assert identity.grad.equal(weights.mT)
        assert not again.equal(weights)


def test_optimizers_under_autocast_and_a_grad_scaler(on_a_card):
    def train(model, device, **kind):
        model = copy.deepcopy(model).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=0.01, **kind)
        scaler = torch.amp.GradScaler(device, 2.0**10)
        batch = torch.linspace(-1, 1, 32, device=device).view(4, 8)
        for blow_up in (1, float("inf"), 1, 1):
            with torch.autocast("cuda", torch.float16):
                loss = nn.functional.cross_entropy(model(batch), torch.arange(4, device=device))
            optimizer.zero_grad()
            scaler.scale(loss * blow_up).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2.0**9
        return list(model.parameters())

    @on_a_card
    def _():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4))
        expected = train(model, "cpu")
        for kind in ({"fused": True}, {"foreach": True}, {"foreach": False}):
            for ours, theirs in zip(train(model, "cuda", **kind), expected, strict=True):
                torch.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=2e-3)


def test_random_numbers_follow_the_cards_generator_alone(on_a_card):
    def draw():
        dropped = nn.functional.dropout(torch.ones(1000, device="cuda"), 0.25)
        return torch.stack(
            [torch.randn(1000, device="cuda"), dropped, torch.randperm(1000, device="cuda")]
        )

    @on_a_card
    def _():
        torch.manual_seed(1)
        on_cpu = torch.get_rng_state()
        first = draw()
        saved = torch.cuda.get_rng_state()
        second = draw()
        assert (first != second).any(1).all()
        assert torch.get_rng_state().equal(on_cpu)
        torch.cuda.set_rng_state(saved)
        assert draw().equal(second)
        torch.manual_seed(1)
        assert draw().equal(first)
        assert first[0].std().item() == pytest.approx(1, abs=0.1)
        assert first[1].mean().item() == pytest.approx(1, abs=0.1)

        ones = torch.ones(100, device="cuda", requires_grad=True)
        dropped = checkpoint(nn.functional.dropout, ones, use_reentrant=False)
        dropped.sum().backward()
        assert ones.grad.equal(dropped)


def test_products_with_a_wider_result(on_a_card):
    @on_a_card
    def _():
        row = torch.ones(1, 257, device="cuda", dtype=torch.bfloat16)
        assert torch.mm(row, row.T, torch.float32).item() == 257
        assert torch.addmm(row[:, :1], row, row.T, torch.float32, beta=2).item() == 259
        total = torch.ones(1, 1, device="cuda")
        torch.addmm(total, row, row.T, torch.float32, out=total)
        assert total.item() == 258


def test_sync_batch_norm_and_sharded_attention(on_ranks):
    @on_ranks(2)
    def _(rank, store):
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", store=store, rank=rank, world_size=2)
        torch.manual_seed(0)
        batch, weights = torch.randn(2, 5, 3, 4)
        whole = nn.BatchNorm1d(3)
        nn.init.normal_(whole.weight)
        synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole)).cuda()
        mine = slice(0, 2) if rank == 0 else slice(2, 5)
        part = batch[mine].cuda().requires_grad_()
        expected, got = whole(batch.requires_grad_()), synced(part)
        expected.backward(weights)
        got.backward(weights[mine].cuda())
        dist.all_reduce(synced.weight.grad)
        assert_close(
            [got, part.grad, synced.weight.grad, *synced.buffers()],
            [expected[mine], batch.grad[mine], whole.weight.grad, *whole.buffers()],
        )

        mesh = init_device_mesh("cuda", (2,))
        for dtype in (torch.float32, torch.bfloat16):
            heads = torch.randn(2, 4, 6, 8)
            expected = results_and_gradients(lambda x: attention(x, x, x), [heads])
            sharded = distribute_tensor(to_card(heads, dtype), mesh, [Shard(1)])
            got = results_and_gradients(lambda x: attention(x, x, x).full_tensor(), [sharded])
            assert_close([got[0], got[1].full_tensor()], expected, dtype)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.16", reason="FSDP has no kernels of its own")
def test_fsdp_packs_gradients_of_mixed_types(on_a_card):
    @on_a_card
    def _():
        gradients = [torch.ones(2, 2, device="cuda").bfloat16(), torch.arange(2.0, device="cuda")]
        packed = torch.empty(2, 3, device="cuda")
        pack = vars(torch)["ops"].fsdp.chunk_cat_mixed_dtype  # cloudpickle fails on `torch.ops`.
        pack(gradients, dim=0, num_chunks=2, out=packed)
        assert packed.tolist() == [[1, 1, 0], [1, 1, 1]]


def test_a_sample_of_the_operator_sweep(environment_with):
    names = "add addmm as_strided cumsum index_put sort nonzero linalg.svd fft.rfft erfinv ldexp"
    names += " multinomial native_batch_norm nn.functional.ctc_loss nn.functional.embedding_bag"
    names += " histc --dtype=float32 --dtype=int64"
    command = [sys.executable, ROOT / "sweeps" / "operators.py", *names.split()]
    swept = subprocess.run(command, env=environment_with(1), capture_output=True, text=True)
    assert swept.stdout.count("0 raise\n0 are wrong\n0 have no CPU result\n100.0%") == 2, swept
