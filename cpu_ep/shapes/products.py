"""The shapes of matrix products."""

from __future__ import annotations

from ..dtypes import Shape
from .axes import broadcast


def multiplied(a: Shape, b: Shape) -> Shape:
    """MatMul's result. A vector operand contributes no axis."""
    if not a or not b or a[-1] != b[-2 if len(b) > 1 else 0]:
        raise ValueError(f"cannot multiply shapes {list(a)} and {list(b)}")
    return broadcast(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


def check_gemm(a: Shape, b: Shape, c: Shape | None) -> None:
    """`a` and `b` are already transposed."""
    if len(a) != 2 or len(b) != 2:
        raise ValueError(f"Gemm needs two matrices, not shapes {list(a)} and {list(b)}")
    result = multiplied(a, b)
    if c is not None and broadcast(result, c) != result:
        raise ValueError(f"an addend of shape {list(c)} does not broadcast to {list(result)}")
