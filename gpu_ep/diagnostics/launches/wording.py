"""What the text and the page say of the counts."""

import shlex
from collections.abc import Iterator, Sequence

from partitioner.graph.report import Copy
from partitioner.graph.sizes import describe_bytes

from . import READ_BACK, Launches

_MOST_NAMED = 6
_LOOK_UPS = ("Gather", "Embed", "IndexedChain")


def counted(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def _some(items: Sequence[str], separator: str = ", ") -> str:
    others = len(items) - _MOST_NAMED
    return separator.join(items[:_MOST_NAMED]) + (f" and {others:,} more" if others > 0 else "")


def _quoted(names: Sequence[str]) -> str:
    return _some([f"'{name}'" for name in names])


def _dim_flags(launches: Launches) -> str:
    return _some([f"--dim {shlex.quote(f'{name}={size}')}" for name, size in launches.assumed_dims.items()], " ")


def summary(launches: Launches) -> str:
    if launches.error:
        return f"Launches could not be counted: {launches.error}"
    total, is_partial = launches.total, launches.left_out or launches.loops
    about = "About " if launches.assumed_read_backs else ""
    copies = counted(total.copies, "pure copy", "pure copies")
    return (
        f"{about}{counted(total.launches, 'launch', 'launches')} {'counted ' if is_partial else ''}in a repeated run, "
        f"with {describe_bytes(total.bytes)} of operands; {copies} among them"
        + (f", with {describe_bytes(total.copy_bytes)}" if total.copies else "")
    )


def notes(launches: Launches) -> Iterator[str]:
    """What the counts rest on, and what they lack."""
    if skipped := launches.total.skipped:
        work = f"{counted(skipped, 'more launch', 'more launches')} ({describe_bytes(launches.total.skipped_bytes)})"
        yield f"Skipped when the shapes repeat: {work}, which only shapes and constants decide"
    if look_ups := [op for op in launches.by_operator if op.startswith(_LOOK_UPS)]:
        yield f"The bytes of {_some(look_ups)} include whole tables, of which a run may read only a few rows"
    if launches.assumed_dims:
        yield f"Assumed sizes: {_dim_flags(launches)}. Give --dim to count at others"
    if shapes := [f"'{name}' {shape}" for name, shape in launches.assumed_shapes.items()]:
        yield f"Assumed shapes: {_some(shapes)}. --dim cannot set an axis that has no name"
    if sizes := list(launches.assumed_read_backs):
        yield f"Assumed to be {READ_BACK}, since only a run can tell these sizes: {_quoted(sizes)}"
    if launches.assumed_true:
        yield f"Assumed true, so that one branch of each If is counted: {_quoted(launches.assumed_true)}"
    if launches.loops:
        yield f"Left out: all iterations but the first of {_quoted(launches.loops)}, and the copies between iterations"
    for each in launches.left_out[:_MOST_NAMED]:
        others = f" and {counted(len(each.nodes) - 1, 'more node')}" if len(each.nodes) > 1 else ""
        yield f"Left out: '{each.nodes[0]}'{others}: {each.reason}"
    if rest := launches.left_out[_MOST_NAMED:]:
        yield f"Left out: {counted(sum(len(each.nodes) for each in rest), 'more node')}, which --json lists"


def size_hint(copy: Copy, launches: Launches) -> str:
    """For a copy whose size has free factors."""
    if copy.bytes is not None:
        return ""
    nbytes, flags = launches.interior_bytes.get(copy.value), _dim_flags(launches)
    if nbytes is None and flags and copy.value not in launches.interior_bytes:  # the counted run does not make it
        return f"fix the inputs' sizes, as with {flags}, to see it in bytes"
    if nbytes is None:
        return "only a run can tell its size" + ("; --dim may settle a part of it" if flags else "")
    if flags:
        return f"{describe_bytes(nbytes)} with {flags}"
    if launches.assumed_shapes:
        return f"{describe_bytes(nbytes)} at the assumed shapes; --dim cannot set an axis that has no name"
    return f"{describe_bytes(nbytes)} the first time that it is made"
