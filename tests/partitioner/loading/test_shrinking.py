import numpy as np
import pytest

from partitioner.loading.shrinking import shrink
from tests.cases.case import normal
from tests.support.backends import explain, open_session
from tests.support.builder import Graph
from tests.support.oracle import assert_close, run_onnxruntime


@pytest.mark.parametrize("named", [True, False])
def test_only_small_inner_constants_of_a_named_graph_are_lifted_early(named):
    g = Graph()
    small, large, shown = (g.Constant(value=normal(n, seed=seed)) for seed, n in enumerate((1, 2000, 1)))
    twin = g.Constant(value=normal(1))
    proto = g.proto(g.Sum(g.input("x", [1]), twin, small, large, shown, g.Constant(value_float=2.0)), shown)
    if not named:
        proto.graph.node[-1].name = ""
    model, feeds = proto.SerializeToString(), {"x": np.ones(1, "float32")}
    assert_close(open_session(model, "cpu").run(None, feeds), run_onnxruntime(model, feeds))

    shrink(proto.graph, merge_nodes=True)
    assert [tensor.name for tensor in proto.graph.initializer] == [small] * named


def test_equal_arithmetic_on_shapes_is_merged_and_counted(backend):
    g = Graph()
    x, y = g.input("x", ["a", "b"]), g.input("y", ["a", "b"])
    sizes = [
        g.Gather(g.Shape(each, start=start), g.Constant(value=np.array(0)))
        for each, start in [(x, 0), (x, 0), (x, 1), (y, 0)]
    ]
    draws = [g.RandomUniformLike(g.Cast(sizes[0], to=1)) for _ in range(2)]
    model = g.model(g.Concat(*(g.Unsqueeze(size, [0]) for size in sizes), axis=0), g.Equal(*draws))
    got = open_session(model, backend).run(None, {"x": normal(2, 3), "y": normal(4, 5)})
    assert_close(got, [np.array([2, 2, 3, 4]), np.array(False)])
    assert explain(model).removed == explain(model, cpu=["Concat"]).removed == {"duplicate": 4}
    assert not explain(model, optimize=False).removed
