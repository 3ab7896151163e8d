"""Chains that pass through views, gathers and pads, each in one launch."""

import functools
from collections.abc import Collection
from typing import Any

import onnx_ir as ir

from cpu_ep.domains import OWN
from cpu_ep.registry import Operator
from cpu_ep.shapes.scatter import BOUNDS
from cpu_ep.shapes.size import ceil_div
from cpu_ep.type_rules import Typed
from partitioner.fusion.chain import Input
from partitioner.fusion.terms import Term

from ...lowering.recorder import Recorder
from ...lowering.registry import Lower, NodeInfo, Unsupported, lowering
from ...lowering.steps import Launch, Output, by_lanes
from ...lowering.strides import BLOCK, collapse, lanes_dividing
from ...lowering.tensor import Tensor
from .readings import Reading, walk
from .term_generator import Tree


def _term_type(*inputs: ir.Value, root: Term) -> Typed:
    return ir.DataType.from_numpy(root.dtype), [None] * root.rank


@lowering("IndexedChain", since=1, domain=OWN, operator=Operator(infer=_term_type))
def indexed_chain(node: NodeInfo, *, root: Term, host: Collection[int]) -> Lower:
    node.host_inputs, tree, rank = frozenset(host), Tree(node, root), max(root.rank, 1)
    code = f"{tree.formulas.code}using Root = {tree.c_type};\n"
    code += f"constexpr int ROOT_RANK = {rank}, MAX_LANES = {tree.lanes};\n"
    module = node.module("indexed_chain.cu", code)

    def launch(reading: Reading, y: Tensor) -> Launch:
        axes = collapse(y.shape, y.strides)
        needs = Reading(y).needs(tree.lanes, [stride for _, stride in axes])
        lanes = lanes_dividing(tree.lanes, axes[0][0], *needs, *reading.multiples)
        operands = (y, walk(axes, rank), y.size, reading.operand, tree.fault)
        return Launch(module, by_lanes("chain", lanes), operands, (ceil_div(y.size // lanes, BLOCK),), (BLOCK,))

    def lower(recorder: Recorder, *inputs: Any) -> Tensor:
        reading = tree.read(recorder, inputs)
        y = recorder.empty(reading.tensor.permute(reading.order).shape, root.dtype)
        if y.size:
            step = launch(reading, y)
            step.output = Output(y, functools.partial(launch, reading))
            recorder.add(step)
        return y.unpermute(reading.order)

    return lower


@lowering("Assign", since=1, domain=OWN, host=BOUNDS)
def assign(node: NodeInfo) -> Lower:
    if not (rank := node.input_ranks[0]):
        raise Unsupported("needs the rank of its data")
    operands = [Input(index) if node.has_input(index) else None for index in range(len(node.input_types))]
    return indexed_chain(node, root=Term("Assign", operands, node.dtype, rank), host=BOUNDS)
