"""Operators of onnxruntime that exporters wrote before the standard had its own."""

from __future__ import annotations

import onnx_ir as ir

from .builder import Builder, expansion


@expansion("GridSample")
def grid_sample(
    op: Builder, x: ir.Value, grid: ir.Value, *, align_corners: int = 0, mode: str = "bilinear",
    padding_mode: str = "zeros",
) -> ir.Value:  # fmt: skip
    return op.GridSample(x, grid, align_corners=align_corners, mode=mode.removeprefix("bi"), padding_mode=padding_mode)


@expansion("Trilu")
def trilu(op: Builder, x: ir.Value, k: ir.Value | None = None, *, upper: int = 1) -> ir.Value:
    return op.Trilu(x, k, upper=upper)
