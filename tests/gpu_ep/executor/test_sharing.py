"""What sessions share, and when they give memory back."""

import gc
import pickle

import numpy as np
import pytest

import gpu_ep
from gpu_ep import OrtValue
from gpu_ep.executor.memory.allocator import allocator_of
from tests.cases.case import normal
from tests.support.backends import open_session
from tests.support.builder import Graph
from tests.support.load import device_bytes_in_use

WEIGHTS = {name: normal(512, 512, seed=ord(name)) / 20 for name in "ab"}
MB = 1 << 20


@pytest.fixture
def in_use(device):
    gc.collect()
    allocator_of(device, 0).reclaim()  # sessions that other tests keep would lend their workspaces
    start = device_bytes_in_use(device)
    return lambda: device_bytes_in_use(device) - start


def with_initializers(backend, **given):
    """The two matmuls are packed into one, whose weight is stored transposed."""
    g, options = Graph(), gpu_ep.SessionOptions()
    x = g.input("x", [2, 512])
    y = g.Mul(*(g.MatMul(x, g.constant(np.full_like(weight, ord(name)), name)) for name, weight in WEIGHTS.items()))
    options.add_external_initializers(list(given), [OrtValue.ortvalue_from_numpy(x) for x in given.values()])
    provider = "CPUExecutionProvider" if backend == "cpu" else ("CUDAExecutionProvider", {"device": backend})
    return gpu_ep.InferenceSession(g.model(y), options, [provider])


def check(session, a, b):
    x = normal(2, 512)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], (x @ a) * (x @ b), atol=1e-4)


def test_added_initializers_replace_the_models(backend):
    check(pickle.loads(pickle.dumps(with_initializers(backend, **WEIGHTS, other=normal(1)))), **WEIGHTS)
    with pytest.raises(gpu_ep.InvalidArgument, match=r"'a' is float32 \[3\]; expected float32 \[512, 512\]"):
        with_initializers(backend, a=normal(3))


def test_a_second_session_adds_no_weights_and_no_workspace(device, in_use):
    check(first := with_initializers(device, **WEIGHTS), **WEIGHTS)
    alone = in_use()
    check(second := with_initializers(device, **WEIGHTS), **WEIGHTS)
    assert alone >= 2 * MB and in_use() - alone < 4096 + 2 * MB * (device == "emulated")  # which counts each holder
    assert second._loaded.context.weights.keys() & first._loaded.context.weights.keys()
    other = {**WEIGHTS, "b": -WEIGHTS["b"]}
    check(with_initializers(device, **other), **other)
    first.close()
    check(second, **WEIGHTS)
    second.close()
    assert in_use() == 0


def test_feeding_inputs_that_have_defaults_adds_no_weights(device, in_use):
    g = Graph()
    scale, bias = (g.constant(np.float32([2]), g.input(name, [1])) for name in ("scale", "bias"))
    model = g.model(g.Add(g.Mul(g.Sin(g.MatMul(g.input("x", [2, 512]), WEIGHTS["a"])), scale), bias))
    session, x, sizes = open_session(model, device), normal(2, 512), []
    for fed in ({}, {"scale": [3]}, {"bias": [4]}, {"scale": [5], "bias": [6]}):
        want = np.sin(x @ WEIGHTS["a"]) * fed.get("scale", 2) + fed.get("bias", 2)
        np.testing.assert_allclose(session.run(None, {"x": x, **fed})[0], want, atol=1e-4)
        sizes.append(in_use())
    assert sizes[0] > MB and sizes[-1] - sizes[0] < 8192


def spread(device, **options):
    """A run needs 4n bytes of arena."""
    g = Graph()
    wide = g.Expand(g.input("x", [1]), g.input("n", [1], "int64"))
    return open_session(g.model(g.ReduceMax(g.Abs(wide))), device, optimize=False, **options)


def run(session, nbytes, options=None):
    assert session.run(None, {"x": [-3], "n": [nbytes // 4]}, options)[0].tolist() == [3]


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_memory_goes_with_the_session_that_needed_it(device, in_use, ending):
    small, large = spread(device), spread(device)
    for _ in range(3):
        run(small, 100)
    run(large, MB)
    assert in_use() >= MB
    gc.disable()
    try:
        large = large.close() or large if ending == "close" else None
        assert in_use() < 4096
    finally:
        gc.enable()
    run(small, 100)


def test_a_closed_session_says_so(backend):
    with spread(backend) as session:
        run(session, 100)
    session.close()
    with pytest.raises(gpu_ep.Fail, match="the session is closed"):
        run(session, 100)


def test_shrinkage_frees_the_arena(device, in_use):
    session, options = spread(device), gpu_ep.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0;gpu:0")
    for _ in range(3):
        run(session, MB)
    run(session, MB, options)
    assert in_use() < 4096
    run(session, MB)


def test_gpu_mem_limit_is_kept_and_can_be_used_up(device, in_use):
    session = spread(device, gpu_mem_limit=MB)
    for nbytes in (800_000, 900_000, 100):
        run(session, nbytes)
        with pytest.raises(gpu_ep.Fail, match=r"cannot allocate 2,\d+,\d+ bytes.*gpu_mem_limit is 1,048,576"):
            run(session, 2 * MB)
        assert in_use() <= MB
    assert session.get_provider_options()["CUDAExecutionProvider"]["gpu_mem_limit"] == str(MB)


def test_a_run_that_lacked_memory_holds_none_through_its_error(device):
    g = Graph()
    x = g.input("x", ["n"])
    doubled = g.loop(
        g.input("trips", [], "int64"), None, lambda g, _, on, y: [on, g.Concat(y, y, axis=0)], y=(x, "float32")
    )
    session = open_session(g.model(doubled), device, gpu_mem_limit=MB)
    with pytest.raises(gpu_ep.Fail, match="out of memory") as kept:
        session.run(None, {"x": [1], "trips": 20})
    assert session.run(None, {"x": normal(MB // 20), "trips": 1})[0].size == MB // 20 * 2 and kept.value


def test_a_load_that_lacked_memory_holds_none_through_its_error(device, in_use):
    g = Graph()
    y = g.input("x", [2, 512])
    for name, weight in WEIGHTS.items():
        y = g.MatMul(y, g.constant(weight, g.input(name, [512, 512])))
    with pytest.raises(gpu_ep.Fail, match="for the weights") as kept:
        open_session(g.model(y), device, gpu_mem_limit=3 * MB // 2)
    assert in_use() < 4096 and kept.value
