"""The GPU provider's answer to the partitioner: a prepared lowering for a node, or the reason why there is none."""

from typing import Any

import onnx_ir as ir

from cpu_ep import errors
from cpu_ep.dtypes import PLAIN, DType
from cpu_ep.registry import keywords
from partitioner.graph import nodes
from partitioner.graph.perms import channels_first, channels_last
from partitioner.graph.types import is_tensor
from partitioner.graph.weights import stored
from partitioner.inference.custom import CustomNode, custom_node
from partitioner.placement.provider import Claim, Refusal

from ..lowering.recorder import Recorder
from ..lowering.registry import LOWERINGS, GpuClaim, Lower, NodeInfo, Unsupported
from ..lowering.tensor import Tensor
from .custom.lowering import lower_custom


class GpuProvider:
    """Needs no device, so a model can be explained anywhere."""

    prefers_nhwc = True

    def __init__(self, tf32: bool = False) -> None:
        self._tf32 = tf32

    def _describe(self, node: ir.Node) -> NodeInfo:
        constants = [stored(value) for value in node.inputs]
        dims = [nodes.known_dims(value) for value in node.inputs]
        if node.domain == nodes.NHWC and (turned := dims[0]):  # the lowering sees a channels-first view
            constants[0], dims[0] = None, tuple(turned[axis] for axis in channels_first(len(turned)))
        return NodeInfo(
            input_types=[nodes.dtype(value) for value in node.inputs],
            input_ranks=[None if each is None else len(each) for each in dims],
            _constants=constants,
            output_types=[nodes.dtype(value) for value in node.outputs],
            tf32=self._tf32 and nodes.EXACT not in node.meta,
            _dims=dims,
        )

    def claim(self, node: ir.Node) -> Claim | Refusal:
        if custom := custom_node(node):
            return _claim_custom(node, custom, self._describe(node))
        lowering = LOWERINGS.find(nodes.standard_domain(node), node.op_type, nodes.opset(node))
        if lowering is None:
            return Refusal(f"there is no GPU kernel for {node.op_type}", f"a GPU kernel for {node.op_type}")
        info = self._describe(node)
        try:
            _require_types(node, lowering.other_types)
            if node.inputs and info.dtype not in lowering.dtypes:
                raise Unsupported(f"does not take {info.dtype}")
            if unknown := node.attributes.data.keys() - keywords(lowering.prepare):
                raise Unsupported(f"lacks the attribute '{min(unknown)}'")
            known = nodes.attributes_with_defaults(node) if keywords(lowering.prepare) else {}
            lower = lowering.prepare(info, **{name: known[name] for name in keywords(lowering.prepare) & known.keys()})
        except Unsupported as refusal:
            return Refusal(f"the GPU kernel {refusal}", f"a GPU kernel for this form of {node.op_type}")
        except errors.OPERAND_ERRORS as error:
            raise errors.InvalidGraph(f"{nodes.describe(node)}: {error}") from error
        is_channels_last = node.domain == nodes.NHWC
        return GpuClaim(
            info.host_inputs or lowering.host_inputs,
            None if is_channels_last else info.formula,
            lower=_with_channels_last(lower) if is_channels_last else lower,
            modules=info.modules,
            storage_orders=info.storage_orders,
            state=info.state,
            drops_nans=info.drops_nans,
            updates=() if is_channels_last else info.updates,
        )


def _claim_custom(node: ir.Node, custom: CustomNode, info: NodeInfo) -> Claim | Refusal:
    if custom.op.cuda is None:
        return Refusal("a custom operator with no CUDA kernel", f"give register_op a CUDA kernel for {node.op_type}")
    try:
        _require_types(node)
        lower = lower_custom(info, custom)
    except Unsupported as refusal:
        if custom.op.numpy is None:
            raise errors.NotImplemented(
                f"{custom.label} has no numpy function, and its CUDA kernel {refusal}"
            ) from None
        return Refusal(f"its CUDA kernel {refusal}", f"give register_op a CUDA kernel for this form of {node.op_type}")
    except ValueError as error:
        raise errors.InvalidGraph(f"{custom.label}: {error}") from None
    return GpuClaim(lower=lower, modules=info.modules, storage_orders={}, state=None)


def _with_channels_last(lower: Lower) -> Lower:
    """Both Transposes are views."""

    def wrapped(recorder: Recorder, x: Tensor, *others: Any) -> Tensor:
        result = lower(recorder, x.permute(channels_first(x.ndim)), *others)
        return (result if isinstance(result, Tensor) else result[0]).permute(channels_last(x.ndim))

    return wrapped


def _require_types(node: ir.Node, known: frozenset[DType] = PLAIN) -> None:
    for value in (*node.inputs, *node.outputs):
        if value is None or not value.name or nodes.dtype(value) in known:
            continue
        if value.dtype is None:
            raise Unsupported(f"needs the type of '{value.name}', which is not known before the run")
        if not is_tensor(value):
            raise Unsupported("takes only tensors")
        raise Unsupported(f"does not take {value.dtype.name.lower()}")
