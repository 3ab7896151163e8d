"""Reductions, each a reducer of reducers.cuh."""

from collections.abc import Callable

from cpu_ep.shapes.axes import Ints, normal_axis, reduced_axes

from ...lowering.recorder import Recorder
from ...lowering.registry import Lower, NodeInfo, lowering
from ...lowering.tensor import Tensor
from ..elementwise.readings import Reading
from .ends import Ends, from_memory
from .reduce_generator import Reduce


def reduction(
    node: NodeInfo, op_type: str, keepdims: int, noop_with_empty_axes: int, ends: Ends | None = None
) -> Callable[..., Tensor]:
    reduce = Reduce(node, op_type.removeprefix("Reduce"), ends)

    def lower(recorder: Recorder, x: Reading, axes: Ints | None = None) -> Tensor:
        return reduce.of(recorder, x, reduced_axes(x.tensor.ndim, axes, noop_with_empty_axes), bool(keepdims))

    return lower


def search(
    node: NodeInfo, op_type: str, axis: int, keepdims: int, select_last_index: int, ends: Ends | None = None
) -> Callable[..., Tensor]:
    reduce = Reduce(node, f"Search<{int(op_type == 'ArgMax')}, {int(select_last_index != 0)}>", ends)

    def lower(recorder: Recorder, x: Reading) -> Tensor:
        along = normal_axis(axis, x.tensor.ndim)
        if not x.tensor.shape[along]:
            raise ValueError(f"axis {axis} of shape {list(x.tensor.shape)} is empty")
        return reduce.of(recorder, x, [along], bool(keepdims))

    return lower


def _register(op_type: str, axes_input_since: int = 18) -> None:
    @lowering(op_type, since=axes_input_since, host=(1,))
    def prepare(node: NodeInfo, *, keepdims: int, noop_with_empty_axes: int) -> Lower:
        return from_memory(reduction(node, op_type, keepdims, noop_with_empty_axes))


_register("ReduceSum", axes_input_since=13)
for _reducer in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare"):
    _register(f"Reduce{_reducer}")


def _register_search(op_type: str) -> None:
    @lowering(op_type, since=1)
    def prepare(node: NodeInfo, *, axis: int, keepdims: int, select_last_index: int) -> Lower:
        return from_memory(search(node, op_type, axis, keepdims, select_last_index))


_register_search("ArgMax")
_register_search("ArgMin")
