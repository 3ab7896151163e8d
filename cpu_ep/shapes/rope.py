"""The operands of our own RopeAppend and SlideCache. Tensors of heads are [batch, heads, length, head size]."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from ..dtypes import Array, Shape
from .axes import broadcast, concatenated, ints

T = TypeVar("T")

MOST_TENSORS = 3  # queries, keys and values
WHOLE_HEAD, AS_THE_ANGLES = 0, -1  # for a rotated width
# The cosines and sines are: rows of a table, by position; or broadcast, one for each pair or for each element.
TABLE, PAIRS, ELEMENTS = "table", "pairs", "elements"
SHARED = "shared"  # one for each pair, which broadcast as freely as those for each element

BAD_LENGTH = "a sample has {value} keys; expected 1 to {limit}, as far as the cache and the past reach"
BAD_POSITION = "position {value} is outside the {limit} rows of the rotary cache"


class Heads(NamedTuple, Generic[T]):
    """One tensor's inputs, and its element of each attribute."""

    x: T
    scale: T | None = None  # of an RMS norm over each head, which comes first
    cos: T | None = None
    sin: T | None = None
    positions: T | None = None  # [batch or 1, length]. With fewer axes, the first of a run of them.
    past: T | None = None  # the result is then the present
    epsilon: float = 0.0
    angles: str = ""
    width: int = WHOLE_HEAD
    interleaved: int = 0


FIELDS = Heads._fields.index("epsilon")  # inputs for each tensor
PAST = Heads._fields.index("past")
LAST, TOTAL = MOST_TENSORS * FIELDS, MOST_TENSORS * FIELDS + 1  # the inputs that all share
ATTRIBUTES = Heads._fields[FIELDS:]


def read_heads(inputs: Sequence[Any], **attributes: Sequence[Any]) -> tuple[list[Heads[Any]], Any, Any]:
    """The tensors, then `last` and `total`."""
    padded = [*inputs, *[None] * (TOTAL + 1 - len(inputs))]
    settings = zip(*[attributes[name] for name in ATTRIBUTES])
    tensors = [Heads[Any]._make((*padded[n * FIELDS : (n + 1) * FIELDS], *each)) for n, each in enumerate(settings)]
    return tensors, padded[LAST], padded[TOTAL]


def write_heads(tensors: Sequence[Heads[T]], last: T | None, total: T | None) -> tuple[list[Any], dict[str, Any]]:
    """A node's inputs and attributes."""
    inputs = [value for each in tensors for value in each[:FIELDS]]
    attributes = {name: [getattr(each, name) for each in tensors] for name in ATTRIBUTES}
    return [*inputs, *[None] * (LAST - len(inputs)), last, total], attributes


def fitted(heads: Heads[Any]) -> tuple[Shape, int]:
    """The shape of the new rows, and how many elements of each are rotated."""
    shape, cos, sin = heads.x.shape, heads.cos, heads.sin
    if len(shape) != 4:
        raise ValueError(f"expected heads of 4 axes, not {list(shape)}")
    head = shape[3]
    if heads.scale is not None and heads.scale.shape != (head,):
        raise ValueError(f"the norm's weight has the shape {list(heads.scale.shape)}; expected [{head}]")
    if cos is None or sin is None:
        return shape, 0
    width = 2 * cos.shape[-1] if heads.width == AS_THE_ANGLES else heads.width or head
    if width <= 0 or width % 2 or width > head:
        raise ValueError(f"the rotated width must be positive, even and within a head of {head}, but is {width}")
    if heads.angles in (ELEMENTS, SHARED):
        return (*broadcast(shape[:3], cos.shape[:-1], sin.shape[:-1]), head), width
    if cos.shape != sin.shape or cos.shape[-1] != width // 2 or len(cos.shape) != (2 if heads.angles == TABLE else 4):
        raise ValueError(f"cosines {list(cos.shape)} and sines {list(sin.shape)} do not fit a rotated width of {width}")
    given: Shape = (
        cos.shape[:3:2] if heads.angles == PAIRS else () if heads.positions is None else heads.positions.shape
    )
    if len(given) == 2 and (given[0] not in (1, shape[0]) or given[1] != shape[2]):
        raise ValueError(f"positions of shape {list(given)} do not fit {shape[0]} samples of {shape[2]} tokens")
    if len(given) == 1 and given != (1,):
        raise ValueError(f"expected one first position, not {given[0]}")
    return shape, width


def total_length(total: Array) -> int:
    if len(values := ints(total)) != 1:
        raise ValueError(f"'total_sequence_length' has {len(values)} elements; expected one")
    return values[0]


def present_length(past: Shape, new: Shape, total: int | None) -> int:
    """With `total`, the past may be a buffer that is only partly in use."""
    joined = concatenated([past, new], 2)[2]
    if total is None:
        return joined
    if total < new[2]:
        raise ValueError(f"'total_sequence_length' is {total}, which is less than the {new[2]} new keys")
    return total if total > past[2] else past[2]


def check_lengths(last: Shape, batch: int) -> None:
    if last != (batch,):
        raise ValueError(f"expected a length for each of {batch} samples, not {list(last)}")


def check_sliding(past_k: Shape, past_v: Shape, k: Shape, v: Shape, last: Shape, window: int) -> None:
    check_lengths(last, k[0])
    concatenated([past_k, k], 2)
    if past_v != past_k or v != k:
        raise ValueError(f"the past keys are {list(past_k)}, but the past values {list(past_v)}")
    if past_k[2] < window:
        raise ValueError(f"a sliding cache needs room for its window of {window} keys; the past has {past_k[2]} rows")
