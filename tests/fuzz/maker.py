"""The state of a random graph while it grows.

Inputs and constants are small multiples of a power of two, so that sums and products are exact in any order. Each value
carries a bound on its size and on its rounding error. A step such as Floor is applied only where that error is 0, and
outputs are compared within it, so a difference is always a fault.
"""

import random
from math import log2
from typing import NamedTuple

import numpy as np

from tests.support.builder import Graph

F16, F32, F64, I32, I64 = map(np.dtype, ("float16", "float32", "float64", "int32", "int64"))
SYMBOLS, LONGEST = ("n", "m"), 9
PAST, TOTAL = "past", "total"  # the lengths of a cache, before and after one step
_THIN = "?"  # ends the name of a size that is 1 in some runs, so that only then its input broadcasts
_BITS = {F16: 11, F32: 24, F64: 53, I32: 31, I64: 53}
_LARGEST = {F16: 2e3, F32: 1e5, F64: 1e5, I32: 1e6, I64: 1e6}
_MOST_ELEMENTS = 6000


class Unfit(Exception):
    """This piece does not suit the values that it drew."""


class Value(NamedTuple):
    name: str
    dtype: np.dtype
    shape: tuple  # sizes, and the names of those that change from run to run
    bound: float
    error: float = 0.0
    grain: int = 0  # while it is exact: its bits after the point

    @property
    def rank(self):
        return len(self.shape)


def need(condition):
    if not condition:
        raise Unfit


def most(*dims):
    """The largest product of these sizes."""
    return int(np.prod([dim if isinstance(dim, int) else LONGEST for dim in dims]))


def is_fixed(*dims):
    return all(isinstance(dim, int) and dim > 0 for dim in dims)


class Maker:
    def __init__(self, seed):
        self.random, self._numbers = random.Random(seed), np.random.default_rng(seed)
        self.real = self.choose(F32, F32, F32, F32, F16, F64)
        self.g = Graph(self.choose(13, 17, 18, 21, 23), self.real)
        self.inputs, self.values, self.constants, self._shared = [], [], [], {}
        self._vague = self.chance(0.15)  # the model leaves some fixed sizes unsaid

    def choose(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def array(self, shape, dtype, grain=2, bound=2):
        grain = grain if dtype.kind == "f" else 0
        return np.asarray(self._numbers.integers(-bound << grain, (bound << grain) + 1, shape) / 2**grain).astype(dtype)

    def input(self, shape, dtype=None):
        dtype = dtype or self.real
        name = self.g.input(f"x{len(self.inputs)}", list(map(self._declared, shape)), dtype)
        self.inputs.append(Value(name, dtype, tuple(shape), 2, grain=2 * (dtype.kind == "f")))
        return self.inputs[-1]

    def _declared(self, dim):
        """Exporters also give one name to sizes that differ."""
        if isinstance(dim, int):
            return None if self._vague and self.chance(0.5) else dim
        return dim.removesuffix(_THIN) if dim[0].isalpha() and self.chance(0.5) else dim

    def constant(self, shape, dtype=None, bound=2):
        """Often one that another node reads too."""
        key = tuple(shape), dtype or self.real, bound
        if key not in self._shared or self.chance(0.5):
            name = self.g.constant(self.array(*key[:2], bound=bound))
            self._shared[key] = Value(name, key[1], key[0], bound, grain=2 * (key[1].kind == "f"))
            self.constants.append(self._shared[key])
        return self._shared[key]

    def pick(self, fits=lambda value: True, shape=None):
        """Mostly a recent value; or else a new input or, seldom, a constant, of `shape` if that is given."""
        if (found := list(filter(fits, self.values))) and self.chance(0.95):
            return found[-1] if self.chance(0.6) else self.random.choice(found)
        if shape is None:
            shape = [self.choose(*SYMBOLS, 1, 2, 3, 4, 8) for _ in range(self.choose(0, 1, 2, 2, 3, 3, 4))]
        need(fits(new := self.constant(shape) if is_fixed(*shape) and self.chance(0.15) else self.input(shape)))
        return new

    def partner(self, x):
        """Something that broadcasts to x."""
        shape = [dim if self.chance(0.7) else 1 for dim in x.shape[self.random.randint(0, x.rank) * self.chance(0.5) :]]
        alike = [each for each in self.values if (each.dtype, each.shape) == (x.dtype, x.shape)]
        if alike and self.chance(0.4):
            return self.random.choice(alike)
        return self.operand(shape, x.dtype)

    def operand(self, shape, dtype):
        """A constant or an input that broadcasts to this shape."""
        if self.chance(0.3):
            return self.input([f"{dim}{_THIN}" if self.chance(0.2) else dim for dim in shape], dtype)
        return self.constant([dim if isinstance(dim, int) else 1 for dim in shape], dtype)

    def widener(self, x):
        """Something to which x broadcasts, along new axes or those of size 1; and the shape of the two together."""
        added = [self.choose(1, 1, 2, 3) for _ in range(self.choose(0, 1, 1, 2))]
        shape = (*added, *[self.choose(1, 3, 4) if dim == 1 else dim for dim in x.shape])
        own = [dim if have == 1 or self.chance(0.5) else 1 for dim, have in zip(shape, (*[1] * len(added), *x.shape))]
        return (self.constant if is_fixed(*own) and self.chance(0.6) else self.input)(own, x.dtype), shape

    def keep(self, value):
        need(value.bound <= _LARGEST[value.dtype] and most(*value.shape) <= _MOST_ELEMENTS and value.rank <= 6)
        self.values.append(value)
        return value

    def moved(self, x, name, shape=None):
        return self.keep(x._replace(name=name, shape=x.shape if shape is None else tuple(shape)))

    def computed(self, name, dtype, shape, bound, error, grain=None, steps=1):
        """`error` comes from the operands. Without a `grain`, or beyond the type's bits, each of `steps` rounds."""
        if error or grain is None or log2(max(bound, 1)) + grain >= _BITS[dtype]:
            need(dtype.kind == "f")
            error += 4 * steps * max(bound, 1) * 2.0 ** -min(_BITS[dtype], 48)
        return self.keep(Value(name, dtype, tuple(shape), bound, error, grain or 0))

    def summed(self, name, a, b, shape, terms):
        """A sum of that many products."""
        error = terms * (a.error * b.bound + b.error * (a.bound + a.error))
        return self.computed(name, a.dtype, shape, terms * a.bound * b.bound, error, a.grain + b.grain)

    def joined(self, name, a, b, shape):
        """Each element is a sum or a difference of two, or one of them."""
        return self.computed(name, a.dtype, shape, a.bound + b.bound, a.error + b.error, max(a.grain, b.grain))

    def reduction(self, op, x, axes, **attributes):
        by_input = self.g.opset >= (13 if op == "ReduceSum" else 18)
        return getattr(self.g, op)(x, *[axes] * by_input, **({} if by_input else {"axes": axes}), **attributes)

    def sizes(self):
        """For each name of a dimension."""
        sizes = {symbol: self.choose(0, 1, 1, 2, 3, 4, 5, LONGEST) for symbol in SYMBOLS}
        sizes[PAST] = self.choose(0, 1, 4, LONGEST - 1)
        sizes[TOTAL] = sizes[PAST] + 1
        for dim in (dim for x in self.inputs for dim in x.shape if str(dim).endswith(_THIN)):
            full = dim.removesuffix(_THIN)
            sizes[dim] = self.choose(1, int(sizes.get(full, full)))
        return sizes

    def feeds(self, sizes):
        return {x.name: self.array([sizes.get(dim, dim) for dim in x.shape], x.dtype) for x in self.inputs}
