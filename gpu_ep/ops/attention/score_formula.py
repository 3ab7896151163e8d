"""The source of attention's work on each score, in the form that attention_scores.cuh takes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cpu_ep.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from partitioner.fusion.attention_masks import BY_GRID, BY_KEY, BY_ROW, TABLE
from partitioner.fusion.chain import Input, Operand, Result

from ...device.module import c_type
from ...lowering.formula import Formula, Link, Numbers, generate
from ..elementwise.elementwise import CHOICE, DIVISION


class ScoreFormula(NamedTuple):
    code: str
    numbers: Numbers
    own_numbers: Numbers


def score_formula(chain: Sequence[Link], types: Sequence[DType], kinds: Sequence[str]) -> ScoreFormula:
    """`types` and `kinds` are the operands', which follow the product as the chain's inputs."""
    chain, held, listed = list(map(_cheapened, chain)), list(types), []
    own_code, own_numbers = "", list[int]()
    for n, (dtype, kind) in enumerate(zip(types, kinds), 1):
        own, chain = _split_off(chain, Input(n)) if kind in (BY_ROW, BY_KEY) else ([], chain)
        held[n - 1] = own[-1].dtype if own else dtype
        code, numbers = generate(own, [dtype])
        own_code += f"namespace own{n} {{\n{code}constexpr int FIRST_NUMBER = {len(own_numbers)};\n}}\n"
        own_numbers += numbers.bits
        listed.append(f"X({n}, {c_type(dtype)}, {kind}, {c_type(held[n - 1])}, {n + (kind == TABLE)})")
    code, numbers = generate(chain, [FLOAT32, *held], exact=Input(0))
    code += f"{own_code}#define OPERANDS(X) {' '.join(listed)}\nconstexpr bool HAS_GRIDS = {BY_GRID in kinds:d};\n"
    code += f"constexpr int OWN_NUMBERS = {len(own_numbers) or 1};\n"
    return ScoreFormula(code, numbers, Numbers(bits=own_numbers or [0]))


def _split_off(chain: list[Link], source: Input) -> tuple[list[Link], list[Link]]:
    """The links that need only `source`, if the others need just one result of them; and a chain that is given that."""
    renamed: dict[Input | Result, Operand] = {source: Input(0)}
    own, needed = list[Link](), set[Input | Result]()
    for index, link in enumerate(chain):
        values = [x for x in link.operands if isinstance(x, (Input, Result))]
        if values and all(x in renamed for x in values):
            operands = [renamed[x] if isinstance(x, (Input, Result)) else x for x in link.operands]
            renamed[Result(index)] = Result(len(own))
            own.append(link._replace(operands=operands))
        else:
            needed.update(x for x in values if x in renamed)
    if not own or [renamed[x] for x in needed] != [Result(len(own) - 1)]:
        return [], chain
    given = Link(Formula("x0"), [source], own[-1].dtype)
    return own, [given if Result(index) in renamed else link for index, link in enumerate(chain)]


def _cheapened(link: Link) -> Link:
    """A choice needs no rounding. Dividing each score would cost more than its share of the matmuls."""
    if link.formula.text == CHOICE and link.dtype in (FLOAT16, BFLOAT16):
        return link._replace(dtype=FLOAT32)
    divisor = link.operands[-1]
    if link.formula.text != DIVISION or not isinstance(divisor, np.ndarray) or not 1e-30 < abs(float(divisor)) < 1e30:
        return link
    return Link(Formula("x0 * x1"), [link.operands[0], np.array(1 / float(divisor), FLOAT32)], link.dtype)
