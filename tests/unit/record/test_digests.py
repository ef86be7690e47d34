"""A digest follows the values alone, and misses no small change."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from pytest_distrepro._record.replicas.digests import Digests

DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.uint8, torch.complex64]


def digest(*tensors):
    return Digests(tensors).read()


@given(st.sampled_from(DTYPES), st.integers(1, 20_000), st.integers(0, 7), st.data())
def test_any_flipped_bit_shows_and_no_offset_does(dtype, size, offset, data):
    tensor = torch.arange(size + offset).to(dtype)[offset:]
    changed = tensor.clone()
    assert digest(tensor) == digest(changed)
    raw = changed.view(torch.uint8)
    raw[data.draw(st.integers(0, len(raw) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert digest(tensor) != digest(changed)


def test_order_counts_and_layout_does_not():
    matrix = torch.arange(4096.0).view(64, 64)
    assert digest(matrix) == digest(matrix.T.contiguous().T)
    assert digest(matrix) != digest(matrix[[1, 0, *range(2, 64)]])


def test_what_cannot_be_read_leaves_its_neighbours_alone():
    one, unreadable = torch.ones(3), [torch.empty(3, device="meta"), torch.eye(2).to_sparse()]
    assert digest(*unreadable, one, torch.empty(0)) == bytes(8) + digest(one) + bytes(4)
