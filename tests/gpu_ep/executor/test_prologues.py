"""Work that depends only on shapes and constants is done once for sizes that repeat."""

import numpy as np
import pytest

import gpu_ep
from gpu_ep.executor.plan import prologue
from gpu_ep.executor.run import kept
from tests.cases.case import normal
from tests.support.backends import assert_all_on_gpu, open_session
from tests.support.builder import Graph
from tests.support.fresh_plans import checking_plans
from tests.support.oracle import assert_close, run_onnxruntime

WIDTH = 8


def counting(g, x):
    return g.Range(0, g.Gather(g.Shape(x), 1), 1)


def with_table(table=lambda g, x: g.Cast(g.Unsqueeze(counting(g, x), [1]), to=1)):
    """The softmax keeps the table's work apart from the sum."""
    g = Graph()
    x = g.input("x", ["n", "length", WIDTH])
    return g.model(g.Add(x, g.Softmax(g.Mul(table(g, x), normal(WIDTH) / 8))))


MODEL = with_table()


def launches(session, sizes, model=MODEL):
    counts = []
    with checking_plans():
        for seed, (batch, length) in enumerate(sizes):
            feeds = {"x": np.random.default_rng(seed).normal(size=(batch, length, WIDTH)).astype(np.float32)}
            assert_close(session.run(None, feeds), run_onnxruntime(model, feeds))
            assert_all_on_gpu(session)
            counts.append(session.last_run.launches)
    return counts


def test_a_repeat_skips_it_whatever_the_other_sizes(device):
    session = open_session(MODEL, device)
    assert launches(session, [(2, 5), (2, 5), (3, 5), (3, 6), (3, 6)]) == [3, 1, 1, 3, 1]


def test_the_second_run_is_a_graph(device):
    session = open_session(MODEL, device)
    launches(session, [(2, 5)] * 2)
    assert session.last_run.graph_launches == 1


def test_sizes_that_take_turns_are_all_kept(device):
    assert launches(open_session(MODEL, device), [(2, 5), (2, 6), (2, 7)] * 4)[-6:] == [1] * 6


def test_memory_is_bounded(device):
    session = open_session(MODEL, device)
    launches(session, [(2, length + step) for length in range(4, 64, 2) for step in (0, 1, 0, 1)])
    assert session._loaded.context._pool.device_bytes <= (kept.MOST_RESULTS + 2) * 4096


def test_large_results_are_not_kept(device, monkeypatch):
    monkeypatch.setattr(prologue, "MOST_KEPT_BYTES", 1024)
    assert launches(open_session(MODEL, device), [(2, 32), (2, 32), (2, 33), (2, 33)]) == [3, 1, 3, 3]


def test_they_go_when_memory_is_given_back(device):
    session = open_session(MODEL, device)
    launches(session, [(2, 5)] * 2)
    session._loaded.context.shrink()
    assert session._loaded.context._pool.device_bytes == 0
    assert launches_without_oracle(session) == 3


def test_a_run_that_fits_only_without_them_keeps_none(device):
    """The table takes 256 KB of its own, or else a slot that the wider tensors use later."""
    g = Graph()
    x = g.input("x", ["n", "length", WIDTH])
    y = g.Softmax(g.Add(x, g.Softmax(g.Mul(g.Cast(g.Unsqueeze(counting(g, x), [1]), to=1), normal(WIDTH) / 4096))))
    model = g.model(g.ReduceMax(g.Softmax(g.Concat(y, y, y, axis=2)), [1]))
    session = open_session(model, device, gpu_mem_limit=1000 << 10)
    first, repeat = launches(session, [(1, 4100)] * 2, model)
    assert first == repeat


def test_a_hopeless_run_does_not_cost_the_others_their_prologue(device):
    session = open_session(MODEL, device, gpu_mem_limit=256 << 10)
    with pytest.raises(gpu_ep.Fail, match="out of memory"):
        launches_without_oracle(session, 8000)
    assert launches(session, [(2, 5)] * 2) == [3, 1]


def launches_without_oracle(session, length=5):
    session.run(None, {"x": normal(2, length, WIDTH)})
    return session.last_run.launches


def test_another_session_does_not_disturb_them(device):
    other = with_table(lambda g, x: g.Neg(g.Cast(g.Unsqueeze(counting(g, x), [1]), to=1)))
    first, second = open_session(MODEL, device), open_session(other, device)
    feeds = {"x": normal(2, 5, WIDTH)}
    for session, model in [(first, MODEL), (second, other)] * 3:
        assert_close(session.run(None, feeds), run_onnxruntime(model, feeds))


def test_a_fault_in_it_is_reported_every_time(device):
    session = open_session(with_table(lambda g, x: g.Gather(normal(6, WIDTH), counting(g, x))), device)
    for _ in range(3):
        with pytest.raises(gpu_ep.InvalidArgument, match="out of"):
            launches_without_oracle(session, 7)


def test_random_numbers_are_drawn_every_time(device):
    g = Graph()
    x = g.input("x", ["n"])
    session = open_session(g.model(g.Add(x, g.Softmax(g.RandomNormal(shape=[4])))), device)
    results = [session.run(None, {"x": np.zeros(4, np.float32)})[0].tobytes() for _ in range(4)]
    assert len(set(results)) == 4


def test_an_output_is_written_every_time(device):
    g = Graph()
    x = g.input("x", ["n", "length", WIDTH])
    table = g.Softmax(g.Mul(g.Cast(g.Unsqueeze(counting(g, x), [1]), to=1), normal(WIDTH)))
    model = g.model(table, g.Add(x, g.CumSum(table, 0)))
    session, feeds = open_session(model, device), {"x": normal(2, 5, WIDTH)}
    bound = {"x": gpu_ep.OrtValue.ortvalue_from_numpy(feeds["x"], device)}
    for values in [session.run_with_ort_values(None, bound) for _ in range(3)]:
        assert_close([value.numpy() for value in values], run_onnxruntime(model, feeds))


def test_a_fed_size_is_part_of_what_must_repeat(device):
    g = Graph()
    x, start = g.input("x", [5]), g.input("start", [], "int64")
    model = g.model(g.Add(x, g.Softmax(g.Sin(g.Cast(g.Range(start, g.Add(start, 5), 1), to=1)))))
    session = open_session(model, device)
    for first in (0, 0, 3, 0, 3, 3, 9):
        feeds = {"x": normal(5), "start": np.array(first)}
        assert_close(session.run(None, feeds), run_onnxruntime(model, feeds))
