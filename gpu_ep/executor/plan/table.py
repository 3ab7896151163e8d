"""A plan's work as one table of words, in the form that a device reads.

A run brings one vector: the addresses of the regions, then the sizes. Each word that can change is the sum of two of
its entries and a constant, so a few NumPy calls fill in the whole table.
"""

import struct
from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from cpu_ep.dtypes import Array
from cpu_ep.shapes.size import derived, is_size, parts, sizes_in

from ...device.module import Module
from ...device.protocol import HEAD_WORDS, Libraries
from ...lowering.steps import Fallback, Launch, LibraryCall, Step, Variant
from ...lowering.tensor import ABSOLUTE, Tensor

Term = tuple[int, int, int]  # two places in the vector, and the constant. Place 0, the base of ABSOLUTE, holds 0.


class Sums:
    def __init__(self, terms: Sequence[Term]) -> None:
        self._first, self._second, self._constant = np.array(terms, np.int64).reshape(-1, 3).T.copy()

    def of(self, vector: Array) -> Array:
        return vector[self._first] + vector[self._second] + self._constant

    def places(self, terms: slice) -> list[int]:
        return [*self._first[terms].tolist(), *self._second[terms].tolist()]


class Call(NamedTuple):
    problem: int  # its place among the plan's
    operands: slice  # of the table's `addresses`
    fallback: Fallback | None
    inputs: frozenset[int]  # the places in the vector that decide what it does


class Stretch(NamedTuple):
    """Consecutive steps, which may become a graph."""

    launches: slice  # its rows of the heads
    runs: Sequence[tuple[slice, Call | None]]  # some of those, and the call that follows them
    inputs: Array  # those of its calls. A graph cannot follow a change in them.
    problems: set[int]


class Table:
    """`heads` has a row for each launch, as `Device.launch` takes them. They point into the same memory."""

    def __init__(self, steps: Sequence[Step], regions: int, device: Libraries, name: Callable[[Any], str]) -> None:
        """`name` gives equal problems one name. `sizes` and `problems` hold Sizes, for the planner to take away."""
        self.sizes, self.problems = list[int](), list[Any]()
        self._regions, self._places = regions, dict[object, int]()
        self._lay_out_launches([step for step in steps if isinstance(step, Launch)], device)

        addresses, numbers, rows = list[Term](), dict[str, int](), iter(range(len(steps)))
        self.steps: list[int | Call] = []  # a launch is its row
        for step in steps:
            self.steps.append(next(rows) if isinstance(step, Launch) else self._call(step, addresses, numbers, name))
        self.addresses = Sums(addresses)
        self._pack = struct.Struct(f"{regions + len(self.sizes)}q").pack  # faster than NumPy reads a tuple
        del self._places

    def _place(self, size: int) -> int:
        place = self._places.setdefault(parts(size), self._regions + len(self.sizes))
        if place == self._regions + len(self.sizes):
            self.sizes.append(size)
        return place

    def _term(self, word: int | Tensor) -> Term:
        region, number = (word.buffer.region, word.buffer.offset + word.offset) if type(word) is Tensor else (0, word)
        assert region is not None and not isinstance(number, Tensor)
        return (region, self._place(number), 0) if is_size(number) else (region, ABSOLUTE, number)

    def _lay_out_launches(self, launches: Sequence[Launch], device: Libraries) -> None:
        """The heads come first, then the pointers to each launch's arguments, then those."""
        lengths = [len(words) for launch in launches for words in launch.arguments]
        first_pointer = HEAD_WORDS * len(launches)
        first_argument = first_pointer + len(lengths)
        self._memory = np.zeros(first_argument + sum(lengths), np.int64)
        start = self._memory.ctypes.data
        pointers = list(accumulate([8 * length for length in lengths], initial=start + 8 * first_argument))[:-1]

        heads, arguments = list[Any](), list[Any]()
        places, terms, self._first_words = list[int](), list[Term](), np.zeros(len(launches), np.intp)
        for row, launch in enumerate(launches):
            words = list(chain(*launch.arguments))
            head = [_kernel(device, launch.module, launch.kernel), *launch.geometry]
            head += start + 8 * first_pointer, 8 * len(words)
            first_pointer += len(launch.arguments)
            self._first_words[row] = len(places)
            for part, at in ((head, len(heads)), (words, first_argument + len(arguments))):
                for index, word in enumerate(part):
                    if type(word) is not int or (part is head and not index):  # so no launch is without such a word
                        places.append(at + index)
                        terms.append(self._term(word))
                        part[index] = 0
            heads += head
            arguments += words
        self._memory[:] = heads + pointers + arguments
        self.heads = self._memory[: len(heads)].reshape(-1, HEAD_WORDS)
        self._changing, self._words = np.array(places, np.intp), Sums(terms)

    def _call(
        self, step: LibraryCall, addresses: list[Term], numbers: dict[str, int], name: Callable[[Any], str]
    ) -> Call:
        number = numbers.setdefault(name(step.problem), len(self.problems))
        if number == len(self.problems):
            self.problems.append(step.problem)
        terms = [self._term(x or 0) for x in step.operands]
        inputs = {*(place for term in terms for place in term[:2]), *map(self._place, sizes_in(step.problem))}
        addresses += terms
        return Call(number, slice(len(addresses) - len(terms), len(addresses)), step.fallback, frozenset(inputs))

    def vector(self, bases: Sequence[int], sizes: Sequence[int]) -> Array:
        return np.frombuffer(self._pack(*bases, *sizes), np.int64)

    def fill(self, vector: Array) -> Array:
        """Returns the words that it wrote."""
        self._memory[self._changing] = words = self._words.of(vector)
        return words

    def differing(self, words: Array, earlier: Array) -> Array:
        """For each launch, whether two results of `fill` differ in it."""
        return np.logical_or.reduceat(words != earlier, self._first_words)

    def sizes_of(self, stretch: Stretch) -> list[int]:
        """The places among the sizes of those that it reads."""
        first, end = np.append(self._first_words, len(self._changing))[[stretch.launches.start, stretch.launches.stop]]
        places = {*self._words.places(slice(first, end)), *stretch.inputs.tolist()}
        return sorted(place - self._regions for place in places if place >= self._regions)

    def stretch(self, start: int, stop: int) -> Stretch:
        runs, first, count, offset = list[tuple[slice, Call | None]](), 0, 0, 0
        for step in self.steps[start:stop]:
            if isinstance(step, int):
                offset, count = step - count, count + 1
            else:
                runs.append((slice(first, count), step))
                first = count
        calls = [call for _, call in runs if call]
        runs += [(slice(first, count), None)] * (first < count)
        inputs = np.array(sorted({place for call in calls for place in call.inputs}), np.intp)
        return Stretch(slice(offset, offset + count), runs, inputs, {call.problem for call in calls})


def _kernel(device: Libraries, module: Module, kernel: str | Variant) -> int:
    if isinstance(kernel, str):
        return device.kernel(module, kernel)
    return _variant(device, module, *kernel)


@derived
def _variant(device: Libraries, module: Module, stem: str, suffix: Callable[[int], object], width: int) -> int:
    return device.kernel(module, Variant(stem, suffix, width).name)
