"""If, Loop and Scan, whose bodies read values of the graph around them."""

import numpy as np
from onnx import helper

from tests.support.builder import element_type

from .basic import binary, changed, is_real, spelt, unary, with_axis
from .layers import activation, product
from .maker import I64, Value, is_fixed, need
from .transformer import norm


def _declared(x):
    """onnxruntime wants to know that a Loop's counter is a scalar."""
    return helper.make_tensor_value_info(x.name, element_type(x.dtype), None if x.shape else [])


def _body(m, build, inputs=()):
    """`build` adds nodes, and returns the results. Gives the subgraph, and those."""
    outer, known, m.g.nodes = m.g.nodes, len(m.values), []
    try:
        results, nodes = build(), m.g.nodes
    finally:
        m.g.nodes = outer
        del m.values[known:]
    ports = [list(map(_declared, each)) for each in (inputs, results)]
    return helper.make_graph(nodes, f"body_{nodes[0].name}", *ports), results


def _number(m, x):
    return m.g.Gather(m.g.Shape(x.name), 0) if x.rank and m.chance(0.5) else m.g.Add(m.input([], I64).name, 2)


def _port(m, role, like):
    return like._replace(name=f"{role}{len(m.g.nodes)}")


def branch(m):
    x = m.pick()
    layers = [activation, norm, lambda m, x: product(m, x, x.shape[-1])]
    pieces = [unary, binary, *layers * (is_real(x) and x.rank > 0 and is_fixed(x.shape[-1]))]
    (first, (a,)), (second, (b,)) = (_body(m, lambda: [m.choose(*pieces)(m, x)]) for _ in range(2))
    need(a.shape == b.shape)
    m.joined(m.g.If(m.g.Greater(_number(m, x), 1), then_branch=first, else_branch=second), a, b, a.shape)


def loop(m):
    x, g = m.pick(), m.g
    other, carried = m.partner(x), _port(m, "carried", x)
    step, going = (_port(m, role, Value("", np.dtype(kind), (), 0)) for role, kind in (("step", I64), ("going", bool)))

    def iteration():
        return [going._replace(name=g.Identity(going.name)), x._replace(name=g.Sub(carried.name, other.name))]

    name = g.Loop(g.Min(_number(m, x), 3), np.array(True), x.name, body=_body(m, iteration, [step, going, carried])[0])
    m.computed(
        name, x.dtype, x.shape, x.bound + 3 * other.bound, x.error + 3 * other.error, max(x.grain, other.grain), 3
    )


def scan(m):
    """Running totals along an axis, stacked along any."""
    (x, axis), g = with_axis(m, lambda dim: is_fixed(dim) and dim <= 4), m.g
    length, shape, stacked = x.shape[axis], changed(x.shape, axis), m.random.randrange(x.rank)
    start, state, row = m.input(shape, x.dtype), _port(m, "state", x), _port(m, "row", x)

    def iteration():
        total = g.Add(state.name, row.name)
        return [x._replace(name=total), x._replace(name=g.Neg(total))]

    names = g.Scan(
        start.name, x.name, body=_body(m, iteration, [state, row])[0], num_scan_inputs=1, outputs=2,
        scan_input_axes=[spelt(m, x, axis)], scan_input_directions=[m.choose(0, 1)],
        scan_output_axes=[spelt(m, x, stacked)], scan_output_directions=[m.choose(0, 1)],
    )  # fmt: skip
    for name, each in zip(names, (shape, (*shape[:stacked], length, *shape[stacked:]))):
        m.computed(name, x.dtype, each, 2 + length * x.bound, length * x.error, max(x.grain, start.grain), length)


PIECES = [branch, branch, loop, scan]
WEIGHT = 1
