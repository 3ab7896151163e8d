"""Elementwise formulas, and the CUDA function that a chain of them becomes (see operands.cuh)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cpu_ep.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from partitioner.fusion.chain import Input, Operand, Result

from ..device.module import c_type
from .structs import struct
from .tensor import VECTOR_BYTES, Tensor, scalar_bits

_SCALAR, _COUNTING = 1, 2
# These go into the source, where x ** 2 can become x * x. Any other is an argument, so that layers share a module.
_COMMON_NUMBERS = (-1, 0.5, 1, 2, 3)
_CHEAP_FUNCTIONS = frozenset({"ceil", "clip", "floor", "larger", "magnitude", "negated", "plus", "smaller", "times"})


@dataclass(frozen=True)
class Formula:
    """A C++ expression for a value of type Out. Its operands, widened, are x0, x1 and so on; `numbers` follow them.

    One that sets `fault` needs a `complaint`. Nothing from a model is ever part of the text.
    """

    text: str
    numbers: tuple[float, ...] = ()
    complaint: str = ""

    @property
    def is_costly(self) -> bool:
        """Whether it takes more than a few instructions."""
        return not _CHEAP_FUNCTIONS.issuperset(re.findall(r"(\w+)(?:<[\w<>]+>)?\(", self.text))


class Link(NamedTuple):
    """One formula of a chain."""

    formula: Formula
    operands: Sequence[Operand]
    dtype: DType


@struct("operands.cuh")
class Numbers:
    bits: Sequence[int]


class Function(NamedTuple):
    code: str
    numbers: Numbers  # the argument that holds its scalars


def alone(formula: Formula, arity: int, result: DType) -> list[Link]:
    return [Link(formula, [Input(index) for index in range(arity)], result)]


def listed(name: str, types: Sequence[DType], first: int = 0) -> str:
    return f"#define {name}(X) {' '.join(f'X({n}, {c_type(dtype)})' for n, dtype in enumerate(types, first))}\n"


def generate(
    chain: Sequence[Link], inputs: Sequence[DType], exact: Input | None = None, results: Sequence[int] = ()
) -> Function:
    """Each result is rounded as if it had been stored.

    With `exact`, a 16-bit one that derives from it stays float, and a matmul may be fused with a sum.
    The function returns the last step's result, or those of the steps `results` in a struct Results.
    """
    bits: list[int] = []
    unrounded: set[Input | Result | None] = {exact, Result(len(chain) - 1)}

    def spell(operand: Operand) -> str:
        if isinstance(operand, (Input, Result)):
            return f"{'in' if isinstance(operand, Input) else 't'}{operand.index}"
        if operand.item() in _COMMON_NUMBERS and operand.dtype.itemsize > 1:  # a zero point may be any byte
            return f"Wide<{c_type(operand.dtype)}>({float(operand.item())})"
        bits.append(scalar_bits(operand) or 0)
        return f"widen(from_bits<{c_type(operand.dtype)}>(numbers.bits[{len(bits) - 1}]))"

    lines = []
    for index, (formula, operands, dtype) in enumerate(chain):
        extra: list[Array] = [np.array(number, FLOAT32 if dtype.itemsize < 4 else dtype) for number in formula.numbers]
        named = " ".join(f"auto x{n} = {spell(operand)};" for n, operand in enumerate([*operands, *extra]))
        if any(isinstance(operand, (Input, Result)) and operand in unrounded for operand in operands):
            unrounded.add(Result(index))
        kept = "Wide<Out>" if Result(index) in unrounded else "Out"
        lines.append(
            f"    Wide<{c_type(dtype)}> t{index};\n"
            f"    {{ using Out = {c_type(dtype)}; {named} t{index} = widen(convert<{kept}>({formula.text})); }}\n"
        )
    bits = bits or [0]
    is_coarse = bool(chain) and all(chain[step].dtype in (FLOAT16, BFLOAT16) for step in results or [-1])
    returned, members = f"t{len(chain) - 1}" if chain else "in0", ""
    if results:
        returned = f"Results{{{', '.join(f't{step}' for step in results)}}}"
        members = "".join(f"Wide<{c_type(chain[step].dtype)}> result{n}; " for n, step in enumerate(results))
    parameters = "".join(f", Wide<{c_type(dtype)}> in{n}" for n, dtype in enumerate(inputs))
    code = (
        '#include "formulas.cuh"\n#include "operands.cuh"\n'
        f"constexpr int ARITY = {len(inputs)}, NUMBERS = {len(bits)};\n"
        + (members and f"struct Results {{ {members}}};\n")
        + f"DEVICE auto formula(bool& fault, const Numbers<NUMBERS>& numbers{parameters}) {{\n"
        f"    constexpr bool ROUNDED = {int(exact is None)}, COARSE = {int(is_coarse)};\n"
        f"{''.join(lines)}    return {returned};\n}}\n"
    )
    return Function(code, Numbers(bits=bits))


def pass_inputs(inputs: Sequence[Tensor]) -> tuple[int, list[Any]]:
    """The `sources` argument, and for each input the tensor, or what stands in for its pointer."""
    sources, passed = 0, list[Any](inputs)
    for index, tensor in enumerate(inputs):
        if tensor.buffer.scalar is not None:
            sources, passed[index] = sources | _SCALAR << 2 * index, tensor.buffer.scalar
        elif tensor.buffer.counts_from is not None:
            sources, passed[index] = sources | _COUNTING << 2 * index, tensor.first_count
    return sources, passed


def lanes_for(types: Sequence[DType]) -> int:
    """How many elements a thread takes. Beside float32, 16-bit floats still fill a whole load."""
    widest = max(dtype.itemsize for dtype in types)
    return VECTOR_BYTES // (2 if widest == 4 and (FLOAT16 in types or BFLOAT16 in types) else widest)
