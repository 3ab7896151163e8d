"""Elementwise chains with several results."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from cpu_ep.domains import OWN
from cpu_ep.registry import Operator
from cpu_ep.shapes.axes import broadcast, same_shape
from cpu_ep.shapes.size import ceil_div
from cpu_ep.type_rules import Typed, broadcast_dims
from partitioner.fusion.chain import Step, inputs_of

from ...device.module import c_type
from ...lowering.formula import lanes_for, listed
from ...lowering.recorder import Recorder
from ...lowering.registry import Lower, NodeInfo, lowering
from ...lowering.steps import by_lanes
from ...lowering.strides import lanes_dividing
from ...lowering.tensor import Tensor
from .elementwise import links
from .readings import Reading, computed
from .term_generator import Formulas


def _result_types(*inputs: ir.Value, chain: Sequence[Step], results: Sequence[int]) -> list[Typed]:
    shapes = [broadcast_dims(*(inputs[index].shape for index in inputs_of(chain, step))) for step in results]
    return [(ir.DataType.from_numpy(chain[step].dtype), shape) for step, shape in zip(results, shapes)]


@lowering("SharedElementwise", since=1, domain=OWN, operator=Operator(infer=_result_types))
def shared_elementwise(node: NodeInfo, *, chain: Sequence[Step], results: Sequence[int], rank: int) -> Lower:
    """`results` are steps. Those that broadcasting gives different shapes take a launch for each."""
    types, stored, formulas = node.present_types, [chain[step].dtype for step in results], Formulas()
    name, formula = formulas.add(links(chain), types, results=results)
    lanes, needs, rank = lanes_for([*types, *stored]), [inputs_of(chain, step) for step in results], max(rank, 1)
    root = f"Computed<{rank}, {name}, {', '.join(f'Stored<{c_type(dtype)}>' for dtype in types)}>"
    code = f"{formulas.code}using Root = {root};\n{listed('RESULTS', stored)}constexpr int MAX_LANES = {lanes};\n"
    module = node.module("several.cu", code)

    def launch(recorder: Recorder, inputs: Sequence[Tensor], wanted: Sequence[int]) -> dict[int, Tensor]:
        needed = {index for each in wanted for index in needs[each]}
        operands = [x if at in needed else recorder.literal(np.zeros((), x.dtype)) for at, x in enumerate(inputs)]
        reading = computed(list(map(Reading, operands)), formula(recorder), stored[0], rank, lanes)
        like = reading.tensor.permute(reading.order)
        ys = {each: recorder.empty(like.shape, stored[each]) for each in wanted}
        if like.size:
            usable = lanes_dividing(lanes, like.size, *reading.multiples)
            arguments = (reading.operand, like.size, *map(ys.get, range(len(results))))
            recorder.launch_threads(module, by_lanes("several", usable), arguments, ceil_div(like.size, usable))
        return {each: y.unpermute(reading.order) for each, y in ys.items()}

    def lower(recorder: Recorder, *inputs: Tensor) -> list[Tensor]:
        shapes, made = [broadcast(*[inputs[index].shape for index in each]) for each in needs], dict[int, Tensor]()
        for first, shape in enumerate(shapes):
            if first not in made:
                alike = [each for each in range(first, len(shapes)) if same_shape(shapes[each], shape)]
                made |= launch(recorder, inputs, alike)
        return [made[each] for each in range(len(shapes))]

    return lower
