"""Questions about nodes and values that every stage asks."""

import functools
import sys
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import onnx_ir as ir

from cpu_ep import KERNELS, Kernel, errors
from cpu_ep.domains import OWN
from cpu_ep.dtypes import Array, DType
from cpu_ep.registry import LATEST, OPERATORS, Bound, Operator, defaults, with_channels_last
from cpu_ep.traits import RUN_TIME_ONLY, SHAPE_ONLY, Trait

from .types import is_tensor

_numpy_type = functools.cache(ir.DataType.numpy)
_SHAPE_READERS = frozenset(name for (_, name), operator in LATEST.items() if operator.has(SHAPE_ONLY))
# onnxruntime's domain for a standard operator whose first input and first output are channels-last. Weights are not.
NHWC = "com.ms.internal.nhwc"
LAYOUT_SENSITIVE = frozenset({
    "AveragePool", "BatchNormalization", "Conv", "ConvInteger", "ConvTranspose", "DepthToSpace", "GlobalAveragePool",
    "GlobalLpPool", "GlobalMaxPool", "GridSample", "GroupNormalization", "InstanceNormalization", "LRN", "LpPool",
    "MaxPool", "QLinearConv", "SpaceToDepth",
})  # fmt: skip
GROUP_NORMS = ("GroupNormalization", "InstanceNormalization")
EXACT = "exact"  # in a matmul's `meta`: it may not use TF32
SOURCES = "sources"  # in a fused node's `meta`: the names of the nodes that it stands for
OWN_KERNEL = "kernel"  # in the `meta` of a custom node, or of one that runs on onnx.reference
ORIGIN = "origin"  # in a node's `meta`: the name and operator of the node that it was expanded from
BRANCH = "branch"  # in a node's `meta`: the innermost branch of an If that it came from
LOOP_END = "loop end"  # in the `meta` of a node that stands for a Loop's reading an output of its body on the host


def is_choice(node: ir.Node) -> bool:
    """It picks one output of an If from the results of the two branches."""
    return node.op_type == "If" and node.domain == OWN


def is_loop(node: ir.Node) -> bool:
    return node.op_type == "Loop" and node.domain == OWN


def origin(node: ir.Node) -> tuple[str, str]:
    """The name and the operator that the user's model has for this node."""
    return node.meta.data.get(ORIGIN) or (node.name or "", node.op_type)


def describe(node: ir.Node) -> str:
    name, op_type = origin(node)
    others = [f"'{source}'" for source in node.meta.get(SOURCES, ()) if source != name]
    fused = f", fused with {', '.join(others[:4])}{' and more' * (len(others) > 4)}" if others else ""
    return f"node '{name}' ({op_type}){fused}"


def standard_domain(node: ir.Node) -> str:
    """The domain that defines the node's operator, whatever its layout."""
    domain = node.domain
    return "" if domain == NHWC and node.op_type in LAYOUT_SENSITIVE else domain


def opset(node: ir.Node) -> int:
    if node.version is not None:
        return node.version
    graph = node.graph
    assert graph is not None
    return graph.opset_imports.get(node.domain, 0)


def present_inputs(node: ir.Node) -> list[tuple[int, ir.Value]]:
    """The inputs with their positions, less the optional ones that are left out."""
    return [(index, value) for index, value in enumerate(node.inputs) if value is not None]


def is_one_of(node: ir.Node, op_types: Sequence[str]) -> bool:
    return node.op_type in op_types and not standard_domain(node)


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = value.producer() if value else None
    return node if node and is_one_of(node, op_types) else None


def shape_source(value: ir.Value | None) -> ir.Value | None:
    """The tensor whose whole shape this is."""
    shape = producer(value, "Shape")
    return operand(shape) if shape and attributes(shape) in ({}, {"start": 0}) else None


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def other_operand(node: ir.Node, value: ir.Value) -> ir.Value:
    return operand(node, node.inputs[0] is value)


def rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def optional_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    given = node.attributes.data  # the plain dict, which is several times faster to read
    return [each.value for each in given.values() if each.type == ir.AttributeType.GRAPH] if given else []


def all_nodes(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    """Each before those of its subgraphs. onnx-ir's own walk takes several times as long."""
    found = []
    for node in nodes:
        found.append(node)
        for body in subgraphs(node):
            found += all_nodes(body)
    return found


def constant(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def constant_axes(node: ir.Node) -> list[int] | None:
    """Those of a reduction or an Unsqueeze, from its second input or else its attribute."""
    given = constant(axes) if (axes := optional_input(node, 1)) else node.attributes.get_ints("axes")
    return None if given is None or getattr(given, "ndim", 1) != 1 else [int(axis) for axis in given]


def dtype(value: ir.Value | None) -> DType | None:
    """None for anything but a tensor of a known type."""
    return None if value is None or (kind := value.type) is None or not is_tensor(value) else _numpy_type(kind.dtype)


def known_dims(value: ir.Value | None) -> tuple[int | None, ...] | None:
    """The sizes that are known before any run. None if not even the rank is."""
    if value is None or (shape := value.shape) is None:
        return None
    return tuple([dim if isinstance(dim, int) else None for dim in shape])


def static_size(value: ir.Value) -> int | None:
    """The number of elements, if it is known before any run."""
    dims: Any = known_dims(value)
    return None if dims is None or None in dims or not is_tensor(value) else prod(dims)


def attributes(node: ir.Node) -> dict[str, Any]:
    return {
        name: each.value.numpy() if each.type == ir.AttributeType.TENSOR else each.value
        for name, each in node.attributes.data.items()
    }


def find_cpu_kernel(node: ir.Node) -> Kernel | None:
    """Only a fused node lacks one, and an operator that is left unexpanded for saving."""
    own = node.meta.data.get(OWN_KERNEL)  # this is asked often, and `meta.get` raises and catches an exception
    kernel = own or KERNELS.find(standard_domain(node), node.op_type, opset(node))
    return with_channels_last(kernel) if kernel and node.domain == NHWC else kernel


def find_operator(node: ir.Node) -> Operator | None:
    return node.meta.data.get(OWN_KERNEL) or OPERATORS.find(standard_domain(node), node.op_type, opset(node))


def has_traits(node: ir.Node, traits: Trait) -> bool:
    """Whatever its opset."""
    operator = LATEST.get((standard_domain(node), node.op_type))
    return operator is not None and operator.has(traits)


def data_inputs(node: ir.Node) -> dict[int, ir.Value]:
    """Those that its traits speak of, by position."""
    operator = LATEST.get((standard_domain(node), node.op_type))
    return {index: x for index, x in list(enumerate(node.inputs))[operator.data] if x} if operator else {}


def is_deterministic(node: ir.Node) -> bool:
    return (kernel := find_cpu_kernel(node)) is None or not kernel.has(RUN_TIME_ONLY)


def reads_only_shapes(node: ir.Node) -> bool:
    return node.op_type in _SHAPE_READERS and has_traits(node, SHAPE_ONLY)


def data_readers(value: ir.Value) -> list[ir.Node]:
    """Those that read more than its shape."""
    return [node for node in value.consumers() if not reads_only_shapes(node)]


def attributes_with_defaults(node: ir.Node) -> dict[str, Any]:
    """What the node leaves out comes from its kernel's signature."""
    kernel = find_cpu_kernel(node)
    return {**defaults(kernel.function), **attributes(node)} if kernel else attributes(node)


def attribute(node: ir.Node, name: str) -> Any:
    """Its value, or the default in the kernel's signature."""
    if (given := node.attributes.data.get(name)) is not None:
        return given.value
    operator = standard_domain(node), node.op_type
    kernel = KERNELS.find(*operator, opset(node)) or KERNELS.find(*operator, sys.maxsize)  # it may predate every kernel
    assert kernel is not None, describe(node)
    return defaults(kernel.function)[name]


def cpu_kernel(node: ir.Node) -> Kernel:
    kernel = find_cpu_kernel(node)
    assert kernel is not None, describe(node)
    return kernel


def bind_cpu_kernel(node: ir.Node) -> Bound:
    try:
        return cpu_kernel(node).bind(attributes(node), len(node.outputs))
    except errors.OPERAND_ERRORS as error:
        raise errors.InvalidGraph(f"{describe(node)}: {error}") from error
