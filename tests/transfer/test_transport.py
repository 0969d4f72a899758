"""The buffers and the pickling, with both ends in one process."""

import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from repro.remedies.transport.buffers import Mappings, Pool
from repro.remedies.transport.parts import LARGE_BYTES, join, split

from .support import assert_same, shared_buffers


@pytest.fixture
def carry():
    return carrier()


def carrier():
    pool, mappings = Pool(), Mappings()

    def carry(item):
        skeleton, parts = split(item)
        return join(skeleton, mappings.open(pool.send(parts)))

    return carry


@given(
    shape=st.lists(st.sampled_from([0, 1, 3, 40]), max_size=3),
    dtype=st.sampled_from([torch.bool, torch.int16, torch.bfloat16, torch.double, torch.cfloat]),
    view=st.sampled_from(
        [
            lambda x: x,
            lambda x: x.permute(*reversed(range(x.ndim))),
            lambda x: x[None][..., ::2],
            lambda x: x.expand(9, *x.shape),
            lambda x: x.conj(),
        ]
    ),
)
def test_any_tensor_arrives_equal(shape, dtype, view):
    tensor = view(torch.randn(*shape, 50, dtype=torch.cfloat).mul(9).real.to(dtype))
    assert_same(carrier()([tensor, tensor.sum()]), [tensor, tensor.sum()])


@pytest.mark.parametrize(
    "array",
    [
        np.arange(40_000, dtype=">i4").reshape(200, 200).T,
        np.arange(80_000.0)[::-2],
        np.ones(9_000, [("a", "i2"), ("b", "f8")]),
        np.array([{"a": 1}] * 9_000),
        np.broadcast_to(np.arange(100), (100, 100)),
    ],
)
def test_any_array_arrives_equal_and_writable(carry, array):
    arrived = carry(array)
    assert_same(arrived, array)
    assert arrived.flags.writeable


def test_layout_and_unusual_tensors_are_kept(carry):
    last = torch.rand(2, 3, 64, 64).contiguous(memory_format=torch.channels_last)
    weights, sparse = torch.rand(99, 99, requires_grad=True), torch.eye(99).to_sparse()
    arrived = carry([last, weights, sparse, last])
    assert_same(arrived, [last, weights, sparse, last])
    assert arrived[0].stride() == last.stride()
    assert arrived[1].requires_grad
    assert arrived[3] is arrived[0]


def test_a_view_sends_only_its_own_elements(carry):
    assert carry(torch.zeros(100, 10_000)[3]).untyped_storage().nbytes() == 40_000


@pytest.mark.parametrize(
    "hold",
    [
        lambda x: x[3:],
        lambda x: x.numpy()[3:],
        lambda x: x.detach(),
        lambda x: memoryview(x.numpy()),
    ],
)
def test_a_buffer_is_reused_only_after_its_last_view(carry, hold):
    first = carry(torch.zeros(LARGE_BYTES))
    address, view = first.data_ptr(), hold(first)
    del first
    second = carry(torch.ones(LARGE_BYTES))
    assert not np.asarray(view).any()
    del view
    assert carry(second + 1).data_ptr() == address


@given(st.lists(st.tuples(st.integers(1, 5), st.booleans(), st.integers(0, 9)), max_size=60))
def test_held_arrays_survive_any_pattern_of_sizes_and_releases(steps):
    carry, held = carrier(), {}
    for value, (size, as_array, slot) in enumerate(steps):
        sent = torch.full((size * LARGE_BYTES,), value, dtype=torch.uint8)
        held[slot] = value, carry(sent.numpy() if as_array else sent)[1:]
    assert all((view == value).all() for value, view in held.values())


def test_outgrown_and_idle_buffers_are_freed(carry):
    before = len(shared_buffers())
    for size in range(1, 9):
        carry(torch.zeros(size * LARGE_BYTES))
    assert len(shared_buffers()) == before + 1
    held = [carry(torch.zeros(LARGE_BYTES)) for _ in range(9)]
    del held
    for _ in range(40):
        carry(torch.zeros(LARGE_BYTES))
    assert len(shared_buffers()) == before + 1


def test_a_forked_child_cannot_give_back_its_parents_buffer(carry):
    held = [carry(torch.zeros(LARGE_BYTES))]
    if not (child := os.fork()):
        held.clear()
        os._exit(0)
    os.waitpid(child, 0)
    carry(torch.ones(LARGE_BYTES))
    assert not held[0].any()
