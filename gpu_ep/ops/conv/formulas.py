"""For kernels that have more than one chain of formulas."""

from collections.abc import Sequence

from cpu_ep.dtypes import DType

from ...lowering.formula import Function, Link, generate


def generate_named(name: str, chain: Sequence[Link], inputs: Sequence[DType]) -> Function:
    """As `generate`, inside a namespace. A header is included only once, so these stay outside it."""
    code, numbers = generate(chain, inputs)
    headers = "".join(line for line in code.splitlines(keepends=True) if line.startswith("#include"))
    return Function(f"{headers}namespace {name} {{\n{code}}}\n", numbers)
