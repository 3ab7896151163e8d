"""How an operator gets onto the GPU.

A lowering works in two stages. The outer function runs once for each node: it reads types and attributes, asks for
the modules that it may launch, and raises Unsupported if it cannot serve. The function that it returns runs once for
each family of shapes, on Sizes (cpu_ep/shapes/size.py), and only records launches. So no shape can cause a compile.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cpu_ep.dtypes import FLOAT32, PLAIN, Array, DType
from cpu_ep.registry import (
    EARLIER,
    OPERATORS,
    EarlierForm,
    Function,
    Operator,
    Registry,
    attributes_of,
    declare,
    keywords,
)
from partitioner.graph.weights import Stored, computed
from partitioner.placement.provider import Claim

from ..device.module import Module, module
from .formula import Formula
from .tensor import Tensor

# Takes a Recorder and the node's inputs: Tensors, arrays for host inputs, and None for those left out.
Lower = Callable[..., Tensor | Sequence[Tensor]]


class Unsupported(Exception):
    """This node must run on the CPU. The message completes "the GPU kernel ..."."""


class Update(NamedTuple):
    """An output that is an input with more or newer rows along an axis. The lowering gets it from `present_of`."""

    input: int
    output: int
    axis: int
    may_overwrite: bool = False  # data decides where the new rows go. It reports OVERWRITES if that is inside the past.


@dataclass
class NodeInfo:
    """A node, as its lowering sees it."""

    input_types: list[DType | None]  # None: left out
    input_ranks: list[int | None]  # None: left out, or unknown
    _constants: list[Stored | None]
    output_types: list[DType | None]
    tf32: bool  # the session allows it
    _dims: list[tuple[int | None, ...] | None]
    modules: list[Module] = field(default_factory=list)
    storage_orders: dict[int, tuple[int, ...]] = field(default_factory=dict)
    formula: Formula | None = None  # of an elementwise node, which lets it be fused
    state: Array | None = None  # starts device memory that is the node's own across runs; it precedes the inputs
    drops_nans: bool = False  # it may leave a ReLU to a library, unless the Recorder `keeps_nans`
    updates: list[Update] = field(default_factory=list)
    host_inputs: frozenset[int] | None = None  # of a fused node, for which they differ from one to the next

    @property
    def dtype(self) -> DType:
        """The type of the first input."""
        assert self.input_types[0] is not None
        return self.input_types[0]

    @property
    def result_type(self) -> DType:
        assert self.output_types[0] is not None
        return self.output_types[0]

    @property
    def multiplies_in_tf32(self) -> bool:
        return self.tf32 and self.dtype == FLOAT32

    @property
    def present_types(self) -> list[DType]:
        """Of the inputs that are not left out."""
        return [dtype for dtype in self.input_types if dtype is not None]

    def has_input(self, index: int) -> bool:
        return index < len(self.input_types) and self.input_types[index] is not None

    def constant(self, index: int) -> Array | None:
        return None if (weight := self._constants[index]) is None else computed(weight)

    def dims(self, index: int) -> tuple[int | None, ...] | None:
        """What is known of an input's shape at load."""
        return self._dims[index]

    def module(self, file: str, code: str = "", **types: DType | str) -> Module:
        self.modules.append(module(file, code, **types))
        return self.modules[-1]

    def store_as(self, index: int, order: Sequence[int]) -> None:
        """If that input is a constant, it is uploaded with its axes in this order. Only its strides show it."""
        self.storage_orders[index] = tuple(order)


@dataclass(frozen=True, kw_only=True)
class GpuClaim(Claim):
    """A node's prepared lowering, with what it asked for. It is all that the executor knows of an operator."""

    lower: Lower
    modules: Sequence[Module]
    storage_orders: Mapping[int, tuple[int, ...]]
    state: Array | None
    drops_nans: bool = False
    updates: Sequence[Update] = ()


@dataclass(frozen=True)
class Lowering:
    prepare: Callable[..., Lower]
    dtypes: frozenset[DType]  # of the first input
    host_inputs: frozenset[int]
    other_types: frozenset[DType]  # that its inputs and outputs may have


LOWERINGS: Registry[Lowering] = Registry()


def lowering(
    op_type: str,
    *,
    since: int,
    dtypes: frozenset[DType] = PLAIN,
    host: Sequence[int] = (),
    domain: str = "",
    also: frozenset[DType] = frozenset(),
    operator: Operator | None = None,
) -> Callable[[Function], Function]:
    """Attributes are keyword-only; their defaults are the CPU kernel's. `host` lists the inputs read while planning.

    `also` admits types that most kernels do not know. `operator` has the traits and the type rule of an operator
    that has no CPU kernel to declare them.
    """
    if OPERATORS.find(domain, op_type, since) is None and domain:
        declare(domain, op_type, since, operator or Operator())

    def register(prepare: Function) -> Function:
        LOWERINGS.add(domain, op_type, since, Lowering(prepare, dtypes, frozenset(host), PLAIN | also))
        if earlier := EARLIER.get((op_type, since)):
            lowering(op_type, since=earlier.since, dtypes=dtypes)(_for_earlier_form(prepare, earlier))
        return prepare

    return register


def _for_earlier_form(newer: Callable[..., Lower], form: EarlierForm) -> Callable[..., Lower]:
    @attributes_of([*form.attributes, *keywords(newer)])
    def prepare(node: NodeInfo, **attributes: Any) -> Lower:
        inputs = form.pop_inputs(attributes)
        lower = newer(node, **attributes)
        return lambda recorder, x: lower(recorder, x, *inputs)

    return prepare
