"""Elementwise operators. Each is a formula for the generator; kernels/formulas.cuh has the longer ones."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cpu_ep.dtypes import FLOAT32, FLOATS, INTEGERS, PLAIN, DType
from cpu_ep.ops.unary import FLOAT32_MAX

from ..plan.recorder import Recorder
from ..plan.tensor import Tensor
from .map_generator import Map
from .registry import Lower, Site, Unsupported, lowering

_MAX_INPUTS = 8  # of one launch


def mapped(site: Site, formula: str, *numbers: float, complaint: str = "") -> Callable[..., Tensor]:
    """The formula over the node's inputs, and then `numbers`, which it sees in the input's type, widened."""
    inputs = [dtype for dtype in site.input_types if dtype is not None]
    extra = [np.array(number, FLOAT32 if site.dtype.itemsize < 4 else site.dtype) for number in numbers]
    apply = Map(site, formula, inputs + [each.dtype for each in extra], site.result_type, complaint)
    if not extra:
        return apply
    return lambda plan, *tensors: apply(plan, *tensors, *map(plan.literal, extra))


def _plain(formula: str) -> Callable[[Site], Lower]:
    return lambda site: mapped(site, formula)


_FORMULAS: dict[str, tuple[int, frozenset[DType], str]] = {
    "Abs": (1, PLAIN, "magnitude(x0)"),
    "Acos": (7, FLOATS, "acos(x0)"),
    "Acosh": (9, FLOATS, "acosh(x0)"),
    "Add": (7, PLAIN, "x0 + x1"),
    "And": (7, PLAIN, "x0 && x1"),
    "Asin": (7, FLOATS, "asin(x0)"),
    "Asinh": (9, FLOATS, "asinh(x0)"),
    "Atan": (7, FLOATS, "atan(x0)"),
    "Atanh": (9, FLOATS, "atanh(x0)"),
    "BitwiseAnd": (18, INTEGERS, "x0 & x1"),
    "BitwiseNot": (18, INTEGERS, "~x0"),
    "BitwiseOr": (18, INTEGERS, "x0 | x1"),
    "BitwiseXor": (18, INTEGERS, "x0 ^ x1"),
    "Ceil": (1, FLOATS, "ceil(x0)"),
    "Cos": (7, FLOATS, "cos(x0)"),
    "Cosh": (9, FLOATS, "cosh(x0)"),
    "Equal": (7, PLAIN, "x0 == x1"),
    "Erf": (9, FLOATS, "erf(x0)"),
    "Exp": (1, FLOATS, "exp(x0)"),
    "Floor": (1, FLOATS, "floor(x0)"),
    "Greater": (7, PLAIN, "x0 > x1"),
    "GreaterOrEqual": (12, PLAIN, "x0 >= x1"),
    "HardSwish": (14, FLOATS, "x0 * hard_sigmoid<Wide<Out>>(x0, 1 / 6., 0.5)"),
    "IsNaN": (9, FLOATS, "x0 != x0"),
    "Less": (7, PLAIN, "x0 < x1"),
    "LessOrEqual": (12, PLAIN, "x0 <= x1"),
    "Log": (1, FLOATS, "log(x0)"),
    "Mul": (7, PLAIN, "x0 * x1"),
    "Neg": (1, PLAIN, "-x0"),
    "Not": (1, PLAIN, "!x0"),
    "Or": (7, PLAIN, "x0 || x1"),
    "PRelu": (7, PLAIN, "x0 < 0 ? x0 * x1 : x0"),
    "Pow": (7, PLAIN, "power(x0, x1)"),
    "Reciprocal": (1, FLOATS, "1 / x0"),
    "Relu": (1, PLAIN, "larger<Wide<Out>>(x0, 0)"),
    "Round": (11, FLOATS, "rint(x0)"),
    "Sigmoid": (1, FLOATS, "1 / (1 + exp(-x0))"),
    "Sign": (9, PLAIN, "sign(x0)"),
    "Sin": (7, FLOATS, "sin(x0)"),
    "Sinh": (9, FLOATS, "sinh(x0)"),
    "Softplus": (1, FLOATS, "softplus(x0)"),
    "Softsign": (1, FLOATS, "x0 / (1 + fabs(x0))"),
    "Sqrt": (1, FLOATS, "sqrt(x0)"),
    "Sub": (7, PLAIN, "x0 - x1"),
    "Tan": (7, FLOATS, "tan(x0)"),
    "Tanh": (1, FLOATS, "tanh(x0)"),
    "Where": (9, PLAIN, "x0 ? x1 : x2"),
    "Xor": (7, PLAIN, "x0 != x1"),
}
for _name, (_since, _dtypes, _formula) in _FORMULAS.items():
    lowering(_name, since=_since, dtypes=_dtypes)(_plain(_formula))


def _dividing(site: Site, function: str) -> Lower:
    complaint = "integer division by zero" if site.dtype in INTEGERS else ""
    return mapped(site, f"{function}(x0, x1, fault)", complaint=complaint)


@lowering("Div", since=7)
def divide(site: Site) -> Lower:
    return _dividing(site, "divide")


@lowering("Mod", since=10)
def modulo(site: Site, *, fmod: int = 0) -> Lower:
    return _dividing(site, "truncated_mod" if fmod else "floored_mod")


@lowering("IsInf", since=10, dtypes=FLOATS)
def is_inf(site: Site, *, detect_negative: int = 1, detect_positive: int = 1) -> Lower:
    tests = ["x0 == lowest<float>()"] * bool(detect_negative) + ["x0 == highest<float>()"] * bool(detect_positive)
    return mapped(site, " || ".join(tests) or "false")


@lowering("LeakyRelu", since=1, dtypes=FLOATS)
def leaky_relu(site: Site, *, alpha: float = 0.01) -> Lower:
    return mapped(site, "x0 < 0 ? x0 * x1 : x0", alpha)


@lowering("Elu", since=1, dtypes=FLOATS)
def elu(site: Site, *, alpha: float = 1.0) -> Lower:
    return mapped(site, "elu(x0, x1)", alpha)


@lowering("Selu", since=6, dtypes=FLOATS)
def selu(site: Site, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Lower:
    return mapped(site, "x2 * elu(x0, x1)", alpha, gamma)


@lowering("HardSigmoid", since=1, dtypes=FLOATS)
def hard_sigmoid(site: Site, *, alpha: float = 0.2, beta: float = 0.5) -> Lower:
    return mapped(site, "hard_sigmoid(x0, x1, x2)", alpha, beta)


@lowering("Gelu", since=20, dtypes=FLOATS)
def gelu(site: Site, *, approximate: str = "none") -> Lower:
    if approximate not in ("none", "tanh"):
        raise Unsupported("knows only the approximations 'none' and 'tanh'")
    return mapped(site, "gelu_tanh(x0)" if approximate == "tanh" else "gelu_erf(x0)")


@lowering("Clip", since=6, dtypes=FLOATS)
def clip_by_attributes(site: Site, *, min: float = -FLOAT32_MAX, max: float = FLOAT32_MAX) -> Lower:
    return mapped(site, "clip(x0, x1, x2)", min, max)


@lowering("Clip", since=11)
def clip(site: Site) -> Lower:
    formulas = {(True, True): "clip(x0, x1, x2)", (True, False): "larger(x0, x1)", (False, True): "smaller(x0, x1)"}
    apply = mapped(site, formulas.get((site.has_input(1), site.has_input(2)), "x0"))

    def lower(plan: Recorder, x: Tensor, *bounds: Tensor | None) -> Tensor:
        given = [bound for bound in bounds if bound is not None]
        if any(bound.size != 1 for bound in given):
            raise ValueError("min and max must be scalars")
        return apply(plan, x, *(bound.view(()) for bound in given))

    return lower


@lowering("Cast", since=6)
def cast(site: Site, *, to: int = 0, saturate: int = 1, round_mode: str = "up") -> Lower:
    if site.dtype == site.result_type:
        return lambda plan, x, *like: x
    convert = Map(site, "x0", [site.dtype], site.result_type)
    return lambda plan, x, *like: convert(plan, x)


lowering("CastLike", since=15)(cast)


def _register_variadic(op_type: str, step: str, average: bool = False) -> None:
    """`step` joins the result so far with one more input. A long list takes several launches."""

    @lowering(op_type, since=6)
    def prepare(site: Site) -> Lower:
        total, wide = len(site.input_types), FLOAT32 if site.dtype in FLOATS and site.dtype.itemsize < 4 else site.dtype
        stages: list[tuple[Map, int, int]] = []
        for start in range(1, max(total, 2), _MAX_INPUTS - 1):
            end = min(start + _MAX_INPUTS - 1, total)
            formula = "x0"
            for number in range(1, 1 + end - start):
                formula = step.format(formula, f"x{number}")
            last = end == total
            formula = f"({formula}) / {total}" if average and last else formula
            inputs = [wide if stages else site.dtype] + [site.dtype] * (end - start)
            stages.append((Map(site, formula, inputs, site.dtype if last else wide), start, end))

        def lower(plan: Recorder, *inputs: Tensor) -> Tensor:
            result = inputs[0]
            for apply, start, end in stages:
                result = apply(plan, result, *inputs[start:end])
            return result

        return lower


_register_variadic("Max", "larger({}, {})")
_register_variadic("Min", "smaller({}, {})")
_register_variadic("Sum", "{} + {}")
_register_variadic("Mean", "{} + {}", average=True)
