"""Damages a row of tests/cases, in its bytes, its fields or its feeds. Only a gpu_ep.Error may come of it."""

import contextlib
import functools
import random
import warnings

import numpy as np
import onnx
from onnx import numpy_helper

import gpu_ep
from partitioner.partition import UNFORESEEN
from tests.cases import CASES
from tests.support.backends import open_session

INTEGERS = (0, 1, 2, 3, 5, -1, -2, -7, 2**31, 2**40, 2**63 - 1, -(2**63))
REALS = (0.0, -1.0, 0.3, 1e30, float("inf"), float("nan"))
MARK = "\x1b[2J*/ #error $(exit) ../%s"
_LARGEST = 40_000  # bytes, of a model and its feeds


@functools.cache
def small_models():
    built = {name: case.build() for name, case in sorted(CASES.items())}
    return {
        name: (model, feeds)
        for name, (model, feeds) in built.items()
        if len(model) + sum(x.nbytes for x in feeds.values()) <= _LARGEST
    }


class Damage:
    """`row` and `how` say what was done."""

    def __init__(self, seed, rows=None):
        self._random = random.Random(seed)
        self.row = self._random.choice(rows or list(small_models()))
        self.model, feeds = small_models()[self.row]
        self.feeds = dict(feeds)
        kinds = [self._bytes, self._wiring, self._opset, *[self._attribute, self._constant, self._feed] * 3]
        self.how = None
        while self.how is None:
            self._proto = onnx.load_from_string(self.model)
            self.how = self._random.choice(kinds)()
        if self.how != "bytes":
            self.model = self._proto.SerializeToString()

    def check(self, backend):
        """Says whether it ran. A device must not run what the CPU provider refuses: it may read out of bounds."""
        refusal = self._refusal("cpu")
        # A Transpose that cancels checks no rank.
        if backend != "cpu" and not self._refusal(backend) and "(Transpose)" not in str(refusal):
            assert not isinstance(refusal, gpu_ep.InvalidArgument), f"only the CPU provider refuses: {refusal}"
        return refusal is None

    def _refusal(self, backend):
        try:
            with warnings.catch_warnings(action="ignore"):
                open_session(self.model, backend).run(None, self.feeds)
        except gpu_ep.Error as error:
            if UNFORESEEN in str(error):
                raise error.__cause__ from None
            assert "\x1b" not in str(error) and "cannot compile" not in str(error), str(error)
            return error
        return None

    def _bytes(self):
        data = bytearray(self.model)
        at = self._random.randrange(min(len(data), 400)) * self._random.choice((1, -1))
        data[at] = self._random.choice((0, 0xFF, data[at] ^ 1 << self._random.randrange(8)))
        self.model = bytes(data)
        return "bytes"

    def _opset(self):
        self._random.choice(self._proto.opset_import).version = version = self._random.randrange(-1, 32)
        return f"opset {version}"

    def _wiring(self):
        graph, choice = self._proto.graph, self._random.choice
        node = choice(graph.node)
        names = choice((node.input, node.input, node.output))
        others = ["", MARK, *(x.name for x in (*graph.input, *graph.initializer)), *choice(graph.node).output]
        at = self._random.randrange(len(names) + 1)
        names[at : at + 1] = choice(([], [choice(others)], [choice(others)]))
        return f"{node.op_type}({list(node.input)}) -> {list(node.output)}"

    def _attribute(self):
        node, choice = self._random.choice(self._proto.graph.node), self._random.choice
        with contextlib.suppress(onnx.defs.SchemaError, IndexError):  # one that the row leaves at its default
            version = next(each.version for each in self._proto.opset_import if each.domain == node.domain)
            formal = choice(sorted(onnx.defs.get_schema(node.op_type, version, node.domain).attributes.items()))
            if all(each.name != formal[0] for each in node.attribute):
                node.attribute.add(name=formal[0], type=int(formal[1].type))
        if not node.attribute:
            return None
        attribute = choice(node.attribute)
        kind = onnx.AttributeProto.AttributeType.Name(attribute.type).lower()
        values = {"int": INTEGERS, "float": REALS, "string": (b"", MARK.encode(), b"\xff")}.get(kind.rstrip("s"))
        if values and kind.endswith("s"):
            items = getattr(attribute, kind)
            at = self._random.randrange(len(items) + 1)
            items[at : at + 1] = choice(([], [choice(values)], [choice(values)]))
        elif values:
            setattr(attribute, kind[0], choice(values))
        return f"{node.op_type} {attribute.name}={str(onnx.helper.get_attribute_value(attribute))[:80]}"

    def _constant(self):
        if not self._proto.graph.initializer:
            return None
        tensor = self._random.choice(self._proto.graph.initializer)
        array, how = self._changed(numpy_helper.to_array(tensor))
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        return f"constant {tensor.name} {how}"

    def _feed(self):
        if not self._proto.graph.input:
            return None
        value = self._random.choice(self._proto.graph.input)
        self.feeds[value.name], how = self._changed(self.feeds[value.name])
        shape = value.type.tensor_type.shape
        if self._random.random() < 0.3:
            value.type.tensor_type.ClearField("shape")
        elif self._random.random() < 0.3:
            del shape.dim[:]
            shape.dim.extend(onnx.TensorShapeProto.Dimension(dim_value=n) for n in self.feeds[value.name].shape)
        else:
            del shape.dim[:]
            shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in self.feeds[value.name].shape)
        return f"feed {value.name} {how}"

    def _changed(self, array):
        choice = self._random.choice
        if array.size and array.dtype.kind in "if" and self._random.random() < (0.6 if array.size < 20 else 0.2):
            array, at = array.copy(), self._random.randrange(array.size)
            with np.errstate(all="ignore"):
                array.flat[at] = np.array(choice(INTEGERS if array.dtype.kind == "i" else REALS)).astype(array.dtype)
            return array, f"[{at}] = {array.flat[at]}"
        shape, at = list(array.shape), self._random.randrange(array.ndim or 1)
        size = shape[at] if shape else 1
        shape[at : at + 1] = choice(([], [0], [1], [size + 1], [abs(size - 1)], [size * 2], [size, 1], [2, size]))
        return np.resize(array, shape), f"{list(array.shape)} -> {shape}"
