"""Builds models by calling operators: `g.Relu(g.input("x", ["n", 4]))`."""

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    """A value is its name. Arrays become constants, as do Python floats (of `real`) and ints (int64)."""

    def __init__(self, opset=18, real="float32", numbers=None):
        self.opset, self.real = opset, np.dtype(real)
        self.nodes, self.inputs, self.constants = [], [], []
        self._numbers, self._versions = numbers or itertools.count(), {}

    def input(self, name, shape, dtype=None):
        """`dtype` may also be the TypeProto of a value that is no tensor."""
        is_tensor = not isinstance(dtype, onnx.TypeProto)
        kind = helper.make_tensor_type_proto(element_type(dtype or self.real), shape) if is_tensor else dtype
        self.inputs.append(helper.make_value_info(name, kind))
        return name

    def constant(self, value, name=None):
        array = np.asarray(value)
        if not isinstance(value, (np.ndarray, np.generic)):
            array = array.astype(self.real if array.dtype.kind == "f" and array.size else np.int64)
        self.constants.append(numpy_helper.from_array(array, name or f"c{next(self._numbers)}"))
        return self.constants[-1].name

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, name=None, domain=None, domain_version=1, **attributes):
            self._versions[domain] = domain_version
            names = ["" if x is None else x if isinstance(x, str) else self.constant(x) for x in inputs]
            name = name or f"{op_type}{next(self._numbers)}"
            results = [f"{name}:{index}" for index in range(outputs)]
            for key, value in attributes.items():
                if isinstance(value, np.ndarray):
                    attributes[key] = numpy_helper.from_array(value)
            self.nodes.append(helper.make_node(op_type, names, results, name, domain=domain, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def body(self, build, **inputs):
        """A subgraph. `build` takes its Graph and its inputs, each given as (shape, dtype), and returns its outputs."""
        g = Graph(self.opset, self.real, self._numbers)
        outputs = build(g, *(g.input(f"{name}{next(self._numbers)}", *form) for name, form in inputs.items()))
        made = {name for node in g.nodes for name in node.output}  # onnxruntime wants each output made anew
        outputs = [outputs] if isinstance(outputs, str) else outputs
        return g.proto(*[made.remove(name) or name if name in made else g.Identity(name) for name in outputs]).graph

    def branch(self, condition, when_true, when_false, **options):
        return self.If(condition, then_branch=self.body(when_true), else_branch=self.body(when_false), **options)

    def loop(self, trips, condition, build, name=None, **carried):
        """Each carried value is (initial value, dtype). `build` also takes the iteration number and the condition."""
        forms = {key: (None, dtype) for key, (_, dtype) in carried.items()}
        body = self.body(build, iteration=([], "int64"), going=([], "bool"), **forms)
        initial = [value for value, _ in carried.values()]
        return self.Loop(trips, condition, *initial, body=body, outputs=len(body.output) - 1, name=name)

    def proto(self, *outputs):
        graph = helper.make_graph(
            self.nodes, "test", self.inputs, [onnx.ValueInfoProto(name=name) for name in outputs], self.constants
        )
        others = {node.domain for node in self.nodes} - {""}
        opsets = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(x, self._versions.get(x, 1)) for x in others),
        ]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def model(self, *outputs):
        return self.proto(*outputs).SerializeToString()
