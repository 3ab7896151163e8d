"""Matmuls of one input become one, whose result is split."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from .fuser import Fuser

WIDTH_STEP = 4  # with any other width, the results after it would be misaligned


def commit_joined(
    fuser: Fuser,
    matmul: ir.Node,
    layers: Sequence[Sequence[ir.Node]],
    widths: Sequence[int],
    fusion: str = "matmuls of one input",
) -> None:
    """Each layer is the nodes that one part of the result stands for. They are in the graph's order."""
    first, results = layers[0][0], [layer[-1].outputs[0] for layer in layers]
    inputs = [matmul.outputs[0], fuser.editor.constant(np.array(widths, np.int64))]
    split = fuser.make("Split", inputs, results, first, version=18, axis=-1)
    split.name = f"{first.name}/Split"
    sources = [node for layer in layers for node in layer]
    fuser.commit(fusion, sources, [matmul, split], dict(zip(results, split.outputs)), before=first)
