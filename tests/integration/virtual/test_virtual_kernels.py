"""What stands in for kernels that have no CPU twin: Triton's, flash-attention's and libraries'."""

import copy
import runpy

import pytest
import torch
from torch import nn

TRITON_KERNELS = """
import triton
import triton.language as tl
from triton.language.extra import libdevice

@triton.autotune([triton.Config({"N": 16}), triton.Config({"N": 16}, num_warps=8)], key=[])
@triton.jit
def arithmetic(a, b, out, total, factor, N: tl.constexpr):
    places = tl.arange(0, N)
    x = tl.load(a + places, mask=places < N - 1, other=2.0)
    y = tl.load(b + places)
    tl.store(out + places, tl.where(x > y, tl.abs(x) * y + 1.5, -y))
    tl.store(out + N + places, libdevice.tanh(x.to(tl.float32) * factor.to(tl.float32)))
    tl.store(out + 2 * N + places, x.to(tl.int16, bitcast=True).to(tl.bfloat16, bitcast=True))
    tl.store(out + 3 * N + places, tl.sum(tl.dot(tl.full((N, N), 1, x.dtype) * x, y[:, None] + tl.zeros((N, N), y.dtype)), 1))
    tl.atomic_add(total + places % 2, tl.full((N,), 0.5, x.dtype))

@triton.jit
def unsupported(a):
    tl.store(a, libdevice.erfcx(tl.load(a)))
"""  # noqa: E501


def test_triton_computes_in_bfloat16_or_names_the_kernel(on_a_card, tmp_path):
    pytest.importorskip("triton")
    (source := tmp_path / "kernels.py").write_text(TRITON_KERNELS)

    @on_a_card
    def _():
        kernels = runpy.run_path(source)
        torch.manual_seed(0)
        x, y = torch.randn(2, 16, device="cuda").bfloat16()
        out, total = x.new_empty(4, 16), x.new_ones(2)
        kernels["arithmetic"][(1,)](x, y, out, total, 0.3)
        x[-1] = 2
        assert out[0].equal(torch.where(x > y, x.abs() * y + 1.5, -y))
        assert out[1].equal((x.float() * 0.3).tanh().bfloat16())
        assert out[2].equal(x)
        torch.testing.assert_close(out[3], (16 * x.float() @ y.float()).expand(16).bfloat16())
        assert total.tolist() == [5, 5]
        with pytest.raises(RuntimeError, match=r"kernel unsupported .*Triton's libdevice\.erfcx"):
            kernels["unsupported"][(1,)](x.float())


def plain_attention(query, key, value, *, behind=99, cap=0):
    """Causal attention of one sequence, with tensors of (positions, heads, features)."""
    key, value = (each.repeat_interleave(query.size(1) // key.size(1), 1) for each in (key, value))
    scores = torch.einsum("qhf,khf->hqk", query, key) / query.size(2) ** 0.5
    if cap:
        scores = cap * (scores / cap).tanh()
    ahead = torch.arange(len(key)) - torch.arange(len(key) - len(query), len(key)).unsqueeze(1)
    scores = scores.masked_fill((ahead > 0) | (ahead < -behind), -torch.inf)
    return torch.einsum("hqk,khf->qhf", scores.softmax(2), value)


def assert_same_attention(on_card, reference, inputs):
    results = []
    for attend, target in ((reference, torch.float32), (on_card, torch.float16)):
        device = "cpu" if attend is reference else "cuda"
        leaves = [each.to(device, target).requires_grad_() for each in inputs]
        output = attend(*leaves)
        weights = torch.linspace(-1, 2, output.numel()).view_as(output).to(output)
        results.append([output, *torch.autograd.grad(output, leaves, weights)])
    for expected, got in zip(*results, strict=True):
        torch.testing.assert_close(got.cpu().float(), expected, rtol=0, atol=1e-2)


def test_flash_attention_and_torchs_packed_attention(on_a_card):
    @on_a_card
    def _():
        from flash_attn import flash_attn_func, flash_attn_varlen_func
        from torch.nn.attention.varlen import varlen_attn

        def starts(*numbers):
            return torch.tensor(numbers, dtype=torch.int32, device="cuda")

        torch.manual_seed(0)
        query, key, value = torch.randn(7, 4, 8), torch.randn(9, 2, 8), torch.randn(9, 2, 8)
        assert_same_attention(
            lambda *x: flash_attn_func(*(t[None] for t in x), 0, None, True, (3, 0), 2.0)[0],
            lambda *x: plain_attention(*x, behind=3, cap=2),
            [query, key, value],
        )
        assert_same_attention(
            lambda *x: flash_attn_varlen_func(*x, starts(0, 3, 7), starts(0, 5, 9), 4, 5, causal=1),
            lambda q, k, v: torch.cat(
                [plain_attention(q[:3], k[:5], v[:5]), plain_attention(q[3:], k[5:], v[5:])]
            ),
            [query, key, value],
        )
        packed = starts(0, 3, 7)
        assert_same_attention(
            lambda *x: varlen_attn(*x, packed, packed, 4, 4, window_size=(-1, 0)),
            lambda *x: torch.cat(
                [plain_attention(*(t[part] for t in x)) for part in (slice(3), slice(3, 7))]
            ),
            torch.randn(3, 7, 2, 8),
        )


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_softmax_in_float32_gives_its_gradient_in_float16(on_a_card):
    @on_a_card
    def _():
        for softmax in (torch.softmax, torch.log_softmax):
            scores = torch.randn(4, 8).half().requires_grad_()
            gradients = []
            for device in ("cpu", "cuda"):
                picked = softmax(scores.to(device), -1, dtype=torch.float32)[:, 0]
                gradients += torch.autograd.grad(picked.sum(), scores)
            torch.testing.assert_close(*gradients)


def test_a_failed_kernel_raises_in_the_program_and_not_in_the_watchdogs_calls(on_a_card):
    @on_a_card
    def _():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        table, row = torch.ones(4, 4, device="cuda"), torch.tensor([9], device="cuda")
        start.record()
        end.record()
        table.index_select(0, row)
        assert end.query()
        assert start.elapsed_time(end) >= 0
        with pytest.raises(RuntimeError, match="index_select failed on a virtual GPU"):
            torch.cuda.synchronize()


def test_torchs_own_modules_and_integer_kernels(on_a_card):
    @on_a_card
    def _():
        experts = torch.tensor([1, 2, 1], device="cuda")
        for counts in (torch.histc(experts, 4, 0, 3), torch.histc(experts.int(), 4, 0, 3)):
            assert counts.tolist() == [0, 2, 1, 0]
        assert torch.histc(experts, 2).dtype == torch.int64

        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
        batch, padding = torch.randn(2, 3, 8), torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()
        with torch.no_grad():
            expected = encoder.eval()(batch, src_key_padding_mask=padding)
            got = encoder.cuda()(batch.cuda(), src_key_padding_mask=padding.cuda())
        torch.testing.assert_close(got.cpu(), expected)

        for optimizer in (torch.optim.SparseAdam, torch.optim.SGD, torch.optim.Adagrad):
            on_host = nn.Embedding(4, 4, sparse=True)
            on_card = copy.deepcopy(on_host).cuda()
            for table in (on_host, on_card):
                rows = torch.tensor([1, 2, 1], device=table.weight.device)
                (table(rows).square().sum() + table(rows[:1]).sum()).backward()
                optimizer(table.parameters(), lr=0.1).step()
            torch.testing.assert_close(on_card.weight.cpu(), on_host.weight)
