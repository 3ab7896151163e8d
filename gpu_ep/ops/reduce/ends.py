"""What a reduction or a scan reads and writes (ends.cuh)."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cpu_ep.dtypes import DType, Shape
from partitioner.fusion.chain import Input, Step
from partitioner.fusion.terms import Term

from ...lowering.recorder import Recorder
from ...lowering.registry import Lower, NodeInfo
from ...lowering.steps import Operand
from ...lowering.strides import lanes_dividing
from ...lowering.tensor import Tensor
from ..common.rows import lanes_of
from ..elementwise.elementwise import links
from ..elementwise.readings import Reading, computed
from ..elementwise.term_generator import Tree


class Elements(NamedTuple):
    """Row-major."""

    shape: Shape
    operand: Operand
    lanes: Callable[[int], int]  # how many a thread can take at once, in rows of that width


class Ends:
    """Both are in memory."""

    code = ""

    def __init__(self, dtype: DType, total: DType) -> None:
        self.dtype, self.total, self.result = dtype, total, total  # of the elements, the reduction's, and the stored

    def elements(self, recorder: Recorder, x: Reading) -> Elements:
        dense = recorder.dense(x.tensor)
        return Elements(dense.shape, dense, lambda width: lanes_of(dense, width))

    def totals(self, recorder: Recorder, y: Tensor) -> Operand:
        return y


class ChainedEnds(Ends):
    """The elements are those of a term, and the totals pass through `finish`."""

    def __init__(self, node: NodeInfo, root: Term | Input, rank: int, total: DType, finish: Sequence[Step]) -> None:
        self._tree = tree = Tree(node, root)
        super().__init__(tree.dtype, total)
        self.result, self._rank = finish[-1].dtype if finish else total, max(rank, 1)
        same, self._same = tree.formulas.add([], [tree.dtype])
        last, self._finish = tree.formulas.add(links(finish), [total])
        self.code = (
            f"{tree.formulas.code}using Root = Computed<{self._rank}, {same}, {tree.c_type}>;\n"
            f"using Finish = {last};\nconstexpr int MAX_LANES = {tree.lanes};\n#define IN_A_CHAIN\n"
        )

    def read(self, recorder: Recorder, inputs: Sequence[Any]) -> Reading:
        return self._tree.read(recorder, inputs)

    def elements(self, recorder: Recorder, x: Reading) -> Elements:
        lanes = self._tree.lanes
        rows = computed([x], self._same(recorder), self.dtype, self._rank, lanes, row_major=True)
        operand = (rows.operand, self._tree.fault)
        return Elements(rows.tensor.shape, operand, lambda width: lanes_dividing(lanes, width, *rows.multiples))

    def totals(self, recorder: Recorder, y: Tensor) -> Operand:
        return y, self._finish(recorder)


def from_memory(lower: Callable[..., Tensor]) -> Lower:
    """For a lowering whose first input is a Reading."""
    return lambda recorder, x, *others: lower(recorder, Reading(x), *others)
