"""A reduction or a scan that computes its own input, and a reduction's result with the formulas after it."""

from collections.abc import Collection, Sequence
from typing import Any, cast

import onnx_ir as ir

from cpu_ep.domains import OWN
from cpu_ep.registry import Operator
from cpu_ep.type_rules import Typed
from partitioner.fusion.chain import Input, Step
from partitioner.fusion.terms import Term

from ...lowering.recorder import Recorder
from ...lowering.registry import Lower, NodeInfo, lowering
from ...lowering.tensor import Tensor
from ..elementwise.term_generator import other_operands
from .ends import ChainedEnds
from .reduce import reduction, search
from .scans import Scan


def _result_type(*inputs: ir.Value, root: Term, finish: Sequence[Step]) -> Typed:
    return ir.DataType.from_numpy(finish[-1].dtype if finish else root.dtype), [None] * root.rank


@lowering("ChainedReduction", since=1, domain=OWN, operator=Operator(infer=_result_type))
def chained_reduction(node: NodeInfo, *, root: Term, host: Collection[int], finish: Sequence[Step]) -> Lower:
    node.host_inputs, options, source = frozenset(host), root.attributes, cast(Term | Input, root.operands[0])
    rank = source.rank if isinstance(source, Term) else node.input_ranks[source.index] or 0
    ends = ChainedEnds(node, source, rank, root.dtype, finish)
    if root.kind == "CumSum":
        apply = Scan(node, "Sum", ends.dtype, ends).lowering(options["exclusive"], options["reverse"])
    elif root.kind in ("ArgMax", "ArgMin"):
        apply = search(node, root.kind, options["axis"], options["keepdims"], options["select_last_index"], ends)
    else:
        apply = reduction(node, root.kind, options["keepdims"], options.get("noop_with_empty_axes", 0), ends)
    axes = [options["axes"]] if options.get("axes") is not None else []  # an attribute in old opsets

    def lower(recorder: Recorder, *inputs: Any) -> Tensor:
        return apply(recorder, ends.read(recorder, inputs), *axes, *other_operands(root, inputs, 1))

    return lower
