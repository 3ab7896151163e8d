"""Builds models by calling operators: `g.Relu(g.input("x", ["n", 4]))`."""

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    """A value is its name. Arrays become constants, as do Python floats (of `real`) and ints (int64)."""

    def __init__(self, opset=18, real="float32"):
        self.opset, self.real = opset, np.dtype(real)
        self.nodes, self.inputs, self.constants = [], [], []
        self._numbers = itertools.count()

    def input(self, name, shape, dtype=None):
        self.inputs.append(helper.make_tensor_value_info(name, element_type(dtype or self.real), shape))
        return name

    def constant(self, value, name=None):
        array = np.asarray(value)
        if not isinstance(value, (np.ndarray, np.generic)):
            array = array.astype(self.real if array.dtype.kind == "f" and array.size else np.int64)
        self.constants.append(numpy_helper.from_array(array, name or f"c{next(self._numbers)}"))
        return self.constants[-1].name

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, name=None, domain=None, **attributes):
            names = ["" if x is None else x if isinstance(x, str) else self.constant(x) for x in inputs]
            name = name or f"{op_type}{next(self._numbers)}"
            results = [f"{name}:{index}" for index in range(outputs)]
            for key, value in attributes.items():
                if isinstance(value, np.ndarray):
                    attributes[key] = numpy_helper.from_array(value)
            self.nodes.append(helper.make_node(op_type, names, results, name, domain=domain, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def proto(self, *outputs):
        graph = helper.make_graph(
            self.nodes, "test", self.inputs, [onnx.ValueInfoProto(name=name) for name in outputs], self.constants
        )
        others = {node.domain for node in self.nodes} - {""}
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(domain, 1) for domain in others)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def model(self, *outputs):
        return self.proto(*outputs).SerializeToString()
