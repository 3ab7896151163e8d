"""Integers that remember how they were computed, so that one plan can serve many shapes.

Shape rules and lowerings are written for plain integers, and are given a Size in place of each dynamic dimension.
Arithmetic gives another Size. A comparison gives a plain bool, and makes that answer a guard of the plan. Any other use
pins the Size: it adds the guard "equals this value". So no size reaches a plan but through an expression or a guard,
and code that knows nothing of Size is still right. The functions here do without a guard what the builtins pin or
compare for.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar, cast

import numpy as np

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., int])
Atoms = tuple[int, ...]  # sorted numbers of a trace's atoms: its variables, sums and calls


class Tracer(Protocol):
    """Each method that gives an int may give a Size."""

    def product(self, factor: int, atoms: Atoms) -> int: ...

    def add(self, a: int, b: int) -> int: ...

    def operate(self, symbol: str, a: int, b: int, value: int) -> int: ...

    def call(self, function: Callable[..., int], arguments: Sequence[Any]) -> int: ...

    def compute(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any: ...

    def guard(self, a: int, symbol: str, b: int) -> None: ...


def _pinning(operation: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return (lambda a, b: operation(int(a), b)), (lambda b, a: operation(a, int(b)))


def _comparison(operation: Callable[[Any, Any], bool], symbol: str, opposite: str) -> Callable[[Size, Any], bool]:
    def compare(a: Size, b: Any) -> bool:
        if a is b:
            return operation(0, 0)
        if type(b) not in _WHOLE:
            return NotImplemented if b is None else operation(int(a), b)
        holds = operation(a.value, peek(b))
        a.trace.guard(cast(int, a), symbol if holds else opposite, b)
        return holds

    return compare


class Size:
    """`factor` times a product of atoms. Equal expressions are one object.

    It is no subclass of int, so that C code cannot read it unseen, and has no hash, so that no cache can keep it.
    """

    __slots__ = ("atoms", "factor", "text", "trace", "value")
    __array_ufunc__ = None  # NumPy leaves `array * size` to the operators here

    def __init__(self, trace: Tracer, factor: int, atoms: Atoms, value: int, text: str) -> None:
        self.trace, self.factor, self.atoms, self.text = trace, factor, atoms, text
        self.value = value  # in the run that is being traced

    def __add__(self, other: Any) -> Any:
        return self.trace.add(cast(int, self), other) if type(other) in _WHOLE else int(self) + other

    def __mul__(self, other: Any) -> Any:
        if type(other) is Size:
            return self.trace.product(self.factor * other.factor, tuple(sorted(self.atoms + other.atoms)))
        return self.trace.product(self.factor * other, self.atoms) if type(other) in _WHOLE else int(self) * other

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other if type(other) in _WHOLE else int(self) - other

    def __rsub__(self, other: Any) -> Any:
        return -self + other if type(other) in _WHOLE else other - int(self)

    def __floordiv__(self, other: Any) -> Any:
        return _divide(self.trace, self, other) if type(other) in _WHOLE else int(self) // other

    def __rfloordiv__(self, other: Any) -> Any:
        return _divide(self.trace, other, self) if type(other) in _WHOLE else other // int(self)

    def __mod__(self, other: Any) -> Any:
        return _remainder(self.trace, self, other) if type(other) in _WHOLE else int(self) % other

    def __rmod__(self, other: Any) -> Any:
        return _remainder(self.trace, other, self) if type(other) in _WHOLE else other % int(self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.trace.guard(cast(int, self), "==", self.value)
        return self.value

    def __format__(self, specification: str) -> str:
        return format(int(self), specification)

    def __repr__(self) -> str:
        return repr(int(self))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(int(self), dtype)

    __radd__, __rmul__ = __add__, __mul__
    __truediv__, __rtruediv__ = _pinning(operator.truediv)
    __pow__, __rpow__ = _pinning(operator.pow)
    __eq__, __ne__ = _comparison(operator.eq, "==", "!="), _comparison(operator.ne, "!=", "==")
    __lt__, __ge__ = _comparison(operator.lt, "<", ">="), _comparison(operator.ge, ">=", "<")
    __gt__, __le__ = _comparison(operator.gt, ">", "<="), _comparison(operator.le, "<=", ">")
    __hash__ = None  # type: ignore[assignment]


_WHOLE = (int, Size, bool)


def is_size(number: object) -> bool:
    return type(number) is Size


def peek(size: Any) -> Any:
    """Its value, with no guard. Only for a choice that is right whichever way it falls."""
    return size.value if type(size) is Size else size


def parts(size: Any) -> tuple[int, Atoms]:
    return (size.factor, size.atoms) if type(size) is Size else (int(size), ())


def _exact_quotient(trace: Tracer, a: Any, b: Any) -> int | None:
    """None unless b divides a in every run."""
    if b == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    (dividend, atoms), (divisor, cancelled) = parts(a), parts(b)
    if not dividend:
        return 0
    left = list(atoms)
    for atom in cancelled:
        if atom not in left:
            return None
        left.remove(atom)
    return None if dividend % divisor else trace.product(dividend // divisor, tuple(left))


def _divide(trace: Tracer, a: Any, b: Any) -> int:
    exact = _exact_quotient(trace, a, b)
    return trace.operate("//", a, b, peek(a) // peek(b)) if exact is None else exact


def _remainder(trace: Tracer, a: Any, b: Any) -> int:
    return trace.operate("%", a, b, peek(a) % peek(b)) if _exact_quotient(trace, a, b) is None else 0


def derived(function: Function) -> Function:
    """Makes a pure function of integers one expression, whatever it does inside. It must not raise."""

    @functools.wraps(function)
    def traced(*arguments: Any) -> int:
        for each in arguments:
            if type(each) is Size:
                return each.trace.call(function, arguments)
        return function(*arguments)

    return cast(Function, traced)


class Deferred:
    """An object that holds Sizes, and that each run makes anew as `function(*arguments)`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


def sizes_in(structure: Any) -> Iterator[Any]:
    if type(structure) is Size:
        yield structure
    elif isinstance(structure, tuple | list | Deferred):
        for item in structure.arguments if isinstance(structure, Deferred) else structure:
            yield from sizes_in(item)


def computed(function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls a pure function that needs plain values, now and for each new shape. It may raise.

    The arguments and the result may be nested. The result's ints are Sizes, and a guard holds all the rest of it fixed.
    """
    for size in sizes_in(arguments):
        return size.trace.compute(function, arguments)
    return function(*arguments)


def distinct(sizes: Sequence[int]) -> list[int]:
    """One of each expression."""
    return list({parts(size): size for size in sizes}.values())


_min, _max, _gcd = derived(min), derived(max), derived(math.gcd)


def smallest(*sizes: int) -> int:
    return _min(*left) if len(left := distinct(sizes)) > 1 else left[0]


def largest(*sizes: int) -> int:
    return _max(*left) if len(left := distinct(sizes)) > 1 else left[0]


def gcd(*sizes: int) -> int:
    """Mostly a plain integer, since the constant factors alone tend to settle an alignment."""
    plain = math.gcd(*[size for size in sizes if not is_size(size)])
    unsure = [size for size in sizes if is_size(size) and (not plain or parts(size)[0] % plain)]
    if not unsure:
        return plain
    common = math.gcd(plain, *[parts(size)[0] for size in unsure])
    return common * _gcd(plain // common, *[size // common for size in distinct(unsure)])


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def aligned(size: int, alignment: int) -> int:
    return ceil_div(size, alignment) * alignment


@derived
def power_of_two_above(number: int) -> int:
    """The smallest power of two that is not below `number`."""
    return 1 << max(number - 1, 0).bit_length()
