"""A trace: the expressions and guards that planning made of its Sizes, and the Python function that they become."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple, cast

from cpu_ep.shapes import size as size_module
from cpu_ep.shapes import size_array
from cpu_ep.shapes.size import Atoms, Deferred, Size, is_size, parts, peek

# The generated source holds these, operators and integers, and never a model's text.
_ATOM, _NAME = re.compile(r"\ba(\d+)\b"), re.compile(r"\b[aik]\d+\b")
_OWN_FILES = {__file__, size_module.__file__, size_array.__file__}
_MOST_TERMS = 6  # a longer sum is not flattened into others, or running offsets would take quadratic time
_LONGEST_CONDITION = 160  # characters, beyond which no further atom is spelt out


class Condition(NamedTuple):
    """A guard, in words for a user."""

    node: str
    text: str
    source: str  # the line that asked

    def __str__(self) -> str:
        source = f" ({self.source})" if self.source else ""
        return f"{self.node or 'the run'} needed {self.text}{source}"


class Trace:
    """In its source, `i0` is the first of the inputs, `a0` the first atom, and `k0` the first constant."""

    def __init__(self) -> None:
        self.node = ""  # the one being planned
        self._atoms: dict[str, int] = {}  # by their source
        self._values: list[Any] = []
        self._terms: dict[int, dict[Atoms, int]] = {}  # of the atoms that are sums
        self._sizes: dict[tuple[int, Atoms], Size] = {}
        self._guards: dict[str, tuple[str, str, int]] = {}  # by their source: the node, the file and the line
        self._constants: dict[Any, str] = {}
        self._namespace: dict[str, Any] = {"new": tuple.__new__}
        self._labels: dict[str, str] = {}

    def _atom(self, source: str, value: Any) -> int:
        number = self._atoms.setdefault(source, len(self._values))
        if number == len(self._values):
            self._values.append(value)
        return number

    def variable(self, source: str, value: int, label: str = "") -> int:
        atom = self._atom(source, value)
        if label:
            self.label(f"a{atom}", label)
        return self.product(1, (atom,))

    def label(self, name: str, label: str) -> None:
        self._labels[name] = label

    def product(self, factor: int, atoms: Atoms) -> int:
        if not (factor and atoms):
            return int(factor)
        if (size := self._sizes.get((factor, atoms))) is None:
            value = factor * math.prod([self._values[atom] for atom in atoms])
            size = self._sizes[factor, atoms] = Size(self, int(factor), atoms, value, _product_source(factor, atoms))
        return cast(int, size)

    def add(self, a: int, b: int) -> int:
        """Sums are flattened and their common factor taken out, so that `(n + 1) - 1` is `n` again."""
        terms: dict[Atoms, int] = {}
        for factor, atoms in (parts(a), parts(b)):
            inner = self._terms.get(atoms[0]) if len(atoms) == 1 else None
            for product, weight in (inner or {atoms: 1}).items():
                terms[product] = terms.get(product, 0) + factor * weight
        ordered = sorted([term for term in terms.items() if term[1]], reverse=True)
        if len(ordered) < 2:
            return self.product(ordered[0][1], ordered[0][0]) if ordered else 0
        common = math.gcd(*terms.values()) * (1 if ordered[0][1] > 0 else -1)
        terms = {atoms: weight // common for atoms, weight in ordered}
        source = " + ".join([_product_source(weight, atoms) for atoms, weight in terms.items()])
        atom = self._atom(source.replace("+ -", "- "), (peek(a) + peek(b)) // common)
        if len(terms) <= _MOST_TERMS:
            self._terms[atom] = terms
        return self.product(common, (atom,))

    def operate(self, symbol: str, a: int, b: int, value: int) -> int:
        divisor = f"({self.source(b)})" if is_size(b) else b
        return self.variable(f"{self.source(a)} {symbol} {divisor}", value)

    def call(self, function: Callable[..., int], arguments: Sequence[Any]) -> int:
        source = self._call_source(function, arguments)
        known = self._atoms.get(source)
        return self.variable(source, int(function(*_peeked(arguments))) if known is None else self._values[known])

    def compute(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        result = function(*_peeked(arguments))
        form, numbers = _taken_apart(result)
        atom = self._atom(f"{self.constant(_taken_apart)}({self._call_source(function, arguments)})", None)
        name = f"{getattr(function, '__name__', 'the operator').lstrip('_')}(...)"
        self.label(f"a{atom}", name)
        self.label(now := f"a{self._atom(f'a{atom}[0]', None)}", f"the form of {name}")
        self.assume(f"{now} == {self.constant(form, 'what it was')}")
        return _refilled(result, (self.variable(f"a{atom}[1][{at}]", each) for at, each in enumerate(numbers)))

    def guard(self, a: int, symbol: str, b: int) -> None:
        factor, atoms = parts(a)
        if not is_size(b) and symbol in ("==", "!="):
            if b % factor:  # they can never be equal
                return
            a, b = self.product(1, atoms), b // factor
        self.assume(f"{self.source(a)} {symbol} {self.source(b)}")

    def assume(self, source: str) -> None:
        """Adds a guard, which holds in the run that is being traced."""
        if source not in self._guards:
            frame = sys._getframe()
            while frame.f_code.co_filename in _OWN_FILES and frame.f_back:
                frame = frame.f_back
            self._guards[source] = self.node, frame.f_code.co_filename, frame.f_lineno

    def constant(self, value: Any, label: str = "") -> str:
        try:
            hash(key := (type(value), repr(value) if isinstance(value, float) else value))  # 0.0 equals -0.0
        except TypeError:
            key = (type(value), id(value))
        if (name := self._constants.get(key)) is None:
            name = self._constants[key] = self._hold(value)
            self.label(name, label or getattr(value, "__name__", "..."))
        return name

    def _hold(self, value: Any) -> str:
        self._namespace[name := f"k{len(self._namespace)}"] = value
        return name

    def _call_source(self, function: Callable[..., Any], arguments: Sequence[Any]) -> str:
        return f"{self.constant(function)}({', '.join(map(self.source, arguments))})"

    def source(self, value: Any) -> str:
        """An expression for it. Equal structures get the same one."""
        if type(value) is Size:
            return value.text
        if value is None or type(value) in (int, bool):
            return repr(value)
        if isinstance(value, Deferred):
            return self._call_source(value.function, value.arguments)
        if not isinstance(value, tuple | list):
            return self.constant(value)
        items = "".join([f"{self.source(item)}, " for item in value])
        if type(value) in (tuple, list):
            return f"({items})" if type(value) is tuple else f"[{items}]"
        source = f"new({self.constant(type(value))}, ({items}))"
        if _ATOM.search(items):
            return source
        if source not in self._constants:
            self._constants[source] = self._hold(value)
        return self._constants[source]

    def compile(self, inputs: int, result: Any) -> Callable[[Sequence[Any]], Any]:
        """Ends the trace. The function gives `result` for a run's inputs, or the number of a guard that they fail."""
        returned = self.source(result)
        sources, unwritten = list(self._atoms), set(range(len(self._atoms)))
        lines = [f"[{', '.join(f'i{n}' for n in range(inputs))}] = inputs"]

        def write(statement: str) -> None:
            """An atom is computed when it is first needed, and so after the guards that make it safe."""
            needed, pending = [], [statement]
            while pending:
                for atom in unwritten.intersection(map(int, _ATOM.findall(pending.pop()))):
                    unwritten.remove(atom)
                    needed.append(atom)
                    pending.append(sources[atom])
            lines.extend([*(f"a{atom} = {sources[atom]}" for atom in sorted(needed)), statement])

        for number, source in enumerate(self._guards):
            write(f"if not {source}: return {number}")
        write(f"return {returned}")
        body = "\n  ".join(lines)
        # What raises here raises again in the planning that follows, where a node is at hand to be named.
        exec(f"def evaluate(inputs):\n try:\n  {body}\n except Exception:\n  return -1", self._namespace)
        self._sizes, self._values, self._terms, self._constants = {}, [], {}, {}
        return self._namespace.pop("evaluate")

    def condition(self, guard: int) -> Condition:
        if guard < 0:
            return Condition("", "sizes that can be computed", "")
        sources = list(self._atoms)
        text, (node, file, line) = list(self._guards.items())[guard]

        def expanded(match: re.Match[str]) -> str:
            if match[0] in self._labels:
                return match[0]
            source = sources[int(match[1])]
            return source if source.startswith("k") else f"({source})"

        while len(text) < _LONGEST_CONDITION and (longer := _ATOM.sub(expanded, text)) != text:
            text = longer
        text = _NAME.sub(lambda match: self._labels.get(match[0], "..."), text)
        return Condition(node, text, f"{'/'.join(PurePath(file).parts[-2:])}:{line}")


def _product_source(factor: int, atoms: Atoms) -> str:
    names = " * ".join([f"a{atom}" for atom in atoms])
    return (
        f"{factor:d}" if not atoms else names if factor == 1 else f"-{names}" if factor == -1 else f"{factor} * {names}"
    )


def _rebuilt(like: Any, items: list[Any]) -> Any:
    return like._make(items) if hasattr(like, "_make") else type(like)(items)


def _peeked(value: Any) -> Any:
    if isinstance(value, Deferred):
        return value.function(*_peeked(value.arguments))
    return _rebuilt(value, list(map(_peeked, value))) if isinstance(value, tuple | list) else peek(value)


def _taken_apart(value: Any) -> tuple[Any, list[int]]:
    """Its form, which is all of it but its ints, and those."""
    numbers: list[int] = []

    def form(part: Any) -> Any:
        if type(part) is int:
            return numbers.append(part) or int  # type: ignore[func-returns-value]
        if isinstance(part, dict):
            return tuple(part), *map(form, part.values())
        if isinstance(part, tuple | list):
            return tuple(map(form, part))
        return repr(part) if isinstance(part, float) else part

    return form(value), numbers


def _refilled(value: Any, numbers: Iterator[int]) -> Any:
    if isinstance(value, dict):
        return {key: _refilled(item, numbers) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return _rebuilt(value, [_refilled(item, numbers) for item in value])
    return next(numbers) if type(value) is int else value
