"""Generated models that are large in their weights, or in their number of nodes."""

import numpy as np
import onnx

from .builder import Graph
from .networks import encoder

MATRICES_IN_A_LAYER = 5


def write_heavy_model(path, layers, width, skew=0):
    """Its weights go to a file beside it, one at a time, after `skew` bytes. Returns feeds, and the right output.

    Loading makes each weight anew: three are packed into one, one is turned by a Gemm and one by a Transpose.
    """
    g, random = Graph(), np.random.default_rng(0)
    x, feed = g.input("x", ["n", width]), random.standard_normal((2, width), np.float32)
    with path.with_name("weights").open("wb") as file:
        file.write(bytes(skew))

        def weight():
            array = (random.random((width, width), np.float32) - np.float32(0.5)) * np.float32((12 / width) ** 0.5)
            tensor = onnx.TensorProto(name=f"w{len(g.constants)}", data_type=1, dims=array.shape, data_location=1)
            for key, value in (("location", "weights"), ("offset", file.tell()), ("length", array.nbytes)):
                tensor.external_data.add(key=key, value=str(value))
            g.constants.append(tensor)
            file.write(array.data)
            return tensor.name, array

        want = feed
        for _ in range(layers):
            names, (q, k, v, up, down) = zip(*(weight() for _ in range(MATRICES_IN_A_LAYER)))
            mixed = g.Tanh(g.Sum(*(g.MatMul(x, name) for name in names[:3])))
            x = g.MatMul(g.Gemm(mixed, names[3], transB=1), g.Transpose(names[4]))
            want = np.tanh(want @ q + want @ k + want @ v) @ up.T @ down.T
    path.write_bytes(g.model(x))
    return {"x": feed}, want


def chain(nodes):
    g = Graph()
    x = g.input("x", ["n", 4])
    for step in range(nodes // 2):
        x = g.Sin(g.Add(x, float(step)))
    return g.model(x)


def views(nodes):
    g = Graph()
    x = g.input("x", ["n", 4])
    for _ in range(nodes // 4):
        x = g.Transpose(g.Identity(g.Reshape(g.Unsqueeze(x, [0]), [4, -1])))
    return g.model(x)


def fan(nodes):
    g = Graph()
    x = g.input("x", ["n", 4])
    parts = [g.Softmax(g.Mul(x, float(step))) for step in range(nodes // 2)]
    return g.model(g.Concat(*parts, axis=1), *parts[::10])


def transformer(nodes):
    return encoder(layers=max(nodes // 77, 1), width=8, heads=2)


def convolutions(nodes):
    """As TensorFlow's exporter writes them."""
    g, random = Graph(), np.random.default_rng(0)
    x = g.input("x", ["n", 4, 4, 4])
    for _ in range(nodes // 5):
        y = g.Conv(g.Transpose(x, perm=[0, 3, 1, 2]), random.random((4, 4, 1, 1), np.float32) / -4)
        x = g.Relu(g.Add(g.Transpose(y, perm=[0, 2, 3, 1]), x))
    return g.model(x)


def calls(nodes):
    """Of one local function."""
    g, body = Graph(), Graph()
    result = body.Softmax(body.Neg("a"))
    x = g.input("x", ["n", 4])
    for _ in range(nodes // 2):
        x = g.Step(x, domain="local")
    proto = g.proto(x)
    proto.functions.append(onnx.helper.make_function("local", "Step", ["a"], [result], body.nodes, proto.opset_import))
    return proto.SerializeToString()


GRAPHS = {each.__name__: each for each in (chain, views, fan, transformer, convolutions, calls)}


def ones(session):
    """Feeds for any of GRAPHS."""
    return {
        each.name: np.ones([n if isinstance(n, int) else 2 for n in each.shape], "i8" if "int" in each.type else "f4")
        for each in session.get_inputs()
    }
