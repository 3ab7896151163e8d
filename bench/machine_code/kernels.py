"""The kernels that are counted. To add one, add a row."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

from tests.cases.attention.attention import padded, qkv
from tests.cases.case import Case, normal
from tests.cases.quantized import quantized
from tests.cases.quantized.nbits import bnb4, product


class Row(NamedTuple):
    case: Callable[[], Any]  # gives a Case (tests/cases/case.py)
    kernel: str  # the start of its name. The plan's first such launch is counted.
    unit: str  # of work
    mark: str  # the opcodes, as a regular expression, by which the inner loop is found and its work is counted
    units_per_mark: float  # that a thread does
    needed: str = "[HI]MMA|LDG|STS"  # of two ways through the loop, that with more of these is counted
    precision: str = "float32"
    part: Literal["inner loop", "epilogue", "all but loops"] = "inner loop"


def _streamed(case: Callable[[], Any], bits: int = 4, precision: str = "float32") -> Row:
    """For every 64 weights a thread stores their codes, 16 bytes at a time, and 16 bytes of scales."""
    return Row(case, "nbits_rows", "weight", r"STS\.128", 64 / (bits // 2 + 1), "HMMA|FFMA|LDG|STS", precision)


def _stream(rows: int, dtype: str = "float16", n: int = 4096, precision: str = "float32", **form: Any) -> Row:
    return _streamed(partial(product, (rows,), 4096, n, dtype=dtype, **form), form.get("bits", 4), precision)


def _tiles(dtype: str) -> Row:
    case = partial(product, (64,), 4096, 4096, dtype=dtype)
    return Row(case, "nbits_tiles", "HMMA", "HMMA", 1, needed=r"HMMA|LDG\.E\.(128|64)|STS")


def _mapped(graph: Callable[..., Any], width: int) -> Row:
    case = partial(Case, graph, normal(64, width, dtype="float16"), opset=21)
    return Row(case, "map_rows", "element", r"STG\.E\.128", 8, r"LDG\.E\.128")


def _silu_gate(g: Any, x: str) -> Any:
    gate, up = g.Split(x, [4096, 4096], axis=1, outputs=2)
    return g.Mul(g.Mul(gate, g.Sigmoid(gate)), up)


def _pre_norm(g: Any, x: str, skip: str, scale: str, bias: str) -> Any:
    return [total := g.Add(x, skip), g.LayerNormalization(total, scale, bias)]


def _norm() -> Row:
    def case() -> Any:
        operands = (normal(*shape, dtype="float16") for shape in ((128, 768), (128, 768), (768,), (768,)))
        return Case(_pre_norm, *operands)

    return Row(case, "norm_vectorized", "element", r"STG\.E\.128", 8, r"LDG\.E\.128", part="all but loops")


def _bert(dtype: str, mmas: int, unit: str, precision: str = "float32") -> Row:
    def case() -> Any:
        return Case(padded, *qkv(512, 512, 64, batch=(1, 12), dtype=dtype), normal(1, 512, dtype=dtype), known=1)

    return Row(case, "attention_64", unit, "HMMA", 1 / mmas, "HMMA|LDG|MUFU", precision)


def _int8(case: Callable[[], Any]) -> Row:
    return Row(case, "integer_product", "IMMA", "IMMA", 1, needed="IMMA|LDG")


def _int8_conv(batch: int, side: int, *filters: int, **options: Any) -> Row:
    return _int8(partial(quantized.image_layer, batch, side, *filters, **options))


def _epilogue(row: Row) -> Row:
    """A thread stores eight results at a time."""
    return row._replace(unit="element", mark="STG", units_per_mark=8, needed="LDG", part="epilogue")


_RESIDUAL = _int8_conv(32, 28, 512, 128, 1, 1, residual=True)
_DEPTHWISE = _int8_conv(32, 28, 192, 1, 3, 3, group=192)

ROWS = {
    "4 bits, float16, 1 row": _stream(1),
    "4 bits, float16, 8 rows": _stream(8),
    "4 bits, float16, 16 rows": _stream(16),
    "4 bits, float16, 1 row, n of 512": _stream(1, n=512),
    "4 bits, float16, 1 row, blocks of 64, zero points": _stream(1, block=64, zeros="packed"),
    "4 bits, float16, 8 rows, blocks of 128, zero points, bias": _stream(8, block=128, zeros="packed", bias=True),
    "4 bits, float16, 8 rows, float zero points": _stream(8, zeros="float"),
    "4 bits, precision float16, 8 rows, zero points": _stream(8, "float32", precision="float16", zeros="packed"),
    "4 bits, bfloat16, 8 rows": _stream(8, "bfloat16"),
    "4 bits, float32, 1 row": _stream(1, "float32"),
    "4 bits, float32, 8 rows": _stream(8, "float32"),
    "8 bits, float16, 8 rows": _stream(8, bits=8),
    "8 bits, bfloat16, 8 rows": _stream(8, "bfloat16", bits=8),
    "8 bits, float32, 1 row": _stream(1, "float32", bits=8),
    "8 bits, float32, 8 rows": _stream(8, "float32", bits=8),
    "NF4, float16, 8 rows": _streamed(partial(bnb4, (8,), 4096, 4096, dtype="float16")),
    "4 bits, float16, 64 rows": _tiles("float16"),
    "attention, float16": _bert("float16", 64, "16 x 64 scores"),
    "attention, tf32": _bert("float32", 64, "16 x 32 scores", "tf32"),
    "attention, float32": _bert("float32", 192, "16 x 32 scores"),
    "GELU, float16": _mapped(lambda g, x: g.Gelu(x), 3072),
    "SiLU gate, float16": _mapped(_silu_gate, 8192),
    "residual and layer norm, float16": _norm(),
    "int8, 3x3, batch 32": _int8_conv(32, 28, 128, 128, 3, 3),
    "int8, 3x3, batch 32, 64 filters": _int8_conv(32, 56, 64, 64, 3, 3),
    "int8, 3x3, batch 1": _int8_conv(1, 14, 256, 256, 3, 3),
    "int8, 7x7 of 3 channels": _int8_conv(32, 224, 64, 3, 7, 7, strides=[2, 2]),
    "int8, 1x1, batch 32": _RESIDUAL,
    "int8, epilogue": _epilogue(_int8_conv(32, 28, 128, 128, 3, 3)),
    "int8, epilogue with a residual": _epilogue(_RESIDUAL),
    "int8, depthwise 3x3": _DEPTHWISE._replace(kernel="integer_depthwise", unit="product", mark="IDP", needed="LDG"),
    "int8, quantising as it loads": _int8(partial(quantized.dynamic_layer, 128, 1536, 384))._replace(
        needed="IMMA|LDG|STS"
    ),
}
