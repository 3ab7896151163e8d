"""onnxruntime's matrix product with its transposes and scale folded in."""

from __future__ import annotations

import onnx_ir as ir

from .builder import Builder, expansion
from .sizes import rank


def _transposed(op: Builder, x: ir.Value, name: str, matrix: int, batch: int) -> ir.Value:
    """With `batch`, the matrix's rows are the first axis, ahead of the batch axes."""
    if not matrix and not batch:
        return x
    axes = list(range(rank(x, name)))
    if batch:
        if len(axes) < 3:
            raise ValueError(f"'transBatch{name}' needs operands with 3 axes or more")
        axes = [*axes[1:-1], 0, axes[-1]]
    if matrix:
        axes[-2:] = reversed(axes[-2:])
    return op.Transpose(x, perm=axes)


@expansion("FusedMatMul")
def fused_matmul(
    op: Builder,
    a: ir.Value,
    b: ir.Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> ir.Value:
    y = op.MatMul(_transposed(op, a, "A", transA, transBatchA), _transposed(op, b, "B", transB, transBatchB))
    return y if alpha == 1 else op.Mul(y, op.number(alpha, y))
