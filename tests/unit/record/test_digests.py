"""A digest follows the values alone, misses no small change, and needs little memory."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pytest_distrepro._record.replicas.digests import Digests, sample_of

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


def test_signs_count():
    values = torch.rand(100, dtype=torch.float64)
    assert digest(values) != digest(-values)


def test_a_tensor_that_is_copied_by_pieces_has_the_same_digest():
    values = torch.rand(3, 5, 301, 307).half()
    misaligned = torch.cat([values.new_zeros(1), values.view(-1)])[1:]
    assert digest(values.to(memory_format=torch.channels_last), misaligned) == digest(values) * 2
    wide = torch.rand(2, 400_001, 2)[:, :, 0]  # Even one of its rows is too large a piece.
    assert digest(wide) == digest(wide.contiguous())


def test_each_of_many_tensors_has_its_own_digest():
    tensors = [torch.full((3,), number) for number in range(150)]
    assert digest(*tensors) == b"".join(map(digest, tensors))


MEGABYTE = 1 << 20
MODELS = {  # Each has 7 MB or more.
    "one large tensor": lambda: [torch.zeros(8 * MEGABYTE)],
    "channels_last": lambda: [torch.zeros(512, 64, 16, 16).to(memory_format=torch.channels_last)],
    "an odd offset": lambda: [torch.zeros(8 * MEGABYTE + 1)[1:]],
    "many small tensors": lambda: list(torch.zeros(1000, 1900)),
}


@pytest.mark.parametrize("model", MODELS)
def test_memory_does_not_grow_with_the_model(model):
    tensors = MODELS[model]()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        digest(*tensors, sample_of(tensors))
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    assert 0 < max(accumulate(event.nbytes() for event in events)) < 3 * MEGABYTE
