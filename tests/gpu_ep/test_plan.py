"""Views and the arena, against NumPy and brute force."""

import itertools

import numpy as np
import pytest

from gpu_ep.executor.plan import arena
from gpu_ep.lowering.tensor import Buffer, Tensor


def elements(tensor, memory):
    return np.lib.stride_tricks.as_strided(memory[tensor.offset // 8 :], tensor.shape, [8 * s for s in tensor.strides])


def test_a_reshape_is_a_view_exactly_when_numpy_finds_one():
    memory = np.arange(2 * 3 * 8)
    whole = Tensor(Buffer(memory.nbytes), memory.dtype, (2, 3, 8))
    shapes = [shape for n in (1, 2, 4) for shape in itertools.product((1, 2, 3, 4, 6, 8, 12, 24), repeat=n)]
    for order, taken in itertools.product(
        itertools.permutations(range(3)), (range(4), range(0, 8, 2), range(7, 3, -1))
    ):
        view = whole.take(2, taken).permute(order)
        for shape in (shape for shape in shapes if np.prod(shape) == 24):
            want, got = elements(view, memory).reshape(shape), view.try_reshape(shape)
            assert (got is not None) == np.shares_memory(want, memory)
            if got is not None:
                np.testing.assert_array_equal(elements(got, memory), want)


@pytest.mark.parametrize("largest", [5000, 50_000_000])
def test_buffers_that_live_together_never_overlap_and_room_is_reused(largest):
    random, buffers = np.random.default_rng(0), []
    for step in range(300):
        buffers.append(buffer := Buffer(int(random.integers(largest))))
        buffer.first_use, buffer.last_use = step, step + int(random.integers(12))
    size = arena.lay_out(buffers, 300)
    for a, b in itertools.combinations(buffers, 2):
        assert a.last_use < b.first_use or a.offset + a.nbytes <= b.offset or b.offset + b.nbytes <= a.offset
    assert all(each.offset >= 300 and each.offset % 256 == 0 and each.offset + each.nbytes <= size for each in buffers)
    assert size < sum(each.nbytes for each in buffers) / 10
