"""Saves a plan's copies: a producer writes straight to where its result is wanted, and the others share launches."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from ...lowering import copying
from ...lowering.steps import Moves, Step
from ...lowering.tensor import Buffer, Tensor
from .work import Work

Allowed = Callable[[Step, Step], bool]  # whether the second may stand for the first
Label = Callable[[Work], None]  # is told whose turn it is, for the guards that follow


def write_in_place(works: Sequence[Work], allowed: Allowed, label: Label) -> list[Work]:
    """For each temporary that one step writes and one move reads, whole."""
    uses, result = defaultdict[Buffer, list[int]](list), list(works)
    for at, work in enumerate(works):
        for x in work.step.tensors:
            uses[x.buffer].append(at)

    def redirect(to: Tensor, source: Tensor, at: int) -> bool:
        first, *others = uses[source.buffer]
        writer = result[first].step
        if others != [at] or source.buffer.region is not None or isinstance(writer, Moves) or not writer.output:
            return False
        y, write_to = writer.output
        if y.buffer is not source.buffer or not (place := _place_of(y, to, source)):
            return False
        if not (step := write_to(place)) or not allowed(writer, step):
            return False
        step.output, result[first] = None, result[first]._replace(step=step)
        return True

    for at, work in enumerate(works):
        if isinstance(work.step, Moves):
            label(work)
            result[at] = work._replace(step=Moves([pair for pair in work.step.pairs if not redirect(*pair, at)]))
    return result


def _place_of(y: Tensor, to: Tensor, source: Tensor) -> Tensor | None:
    """Where each element of y ends up, if that is a view and rows stay together."""
    if y.size != source.size or y.offset or source.offset or not y.is_dense:
        return None
    order = source.memory_order()
    if not source.permute(order).is_dense or copying.is_transposition(to, source):
        return None
    return to.permute(order).try_reshape(y.shape)


def as_launches(works: Sequence[Work], label: Label) -> Iterator[Work]:
    """Neighbouring moves share launches, unless one reads what another writes."""
    waiting: list[Work] = []
    pairs: list[tuple[Tensor, Tensor]] = []

    def flush() -> Iterator[Work]:
        if pairs:
            label(waiting[0])
            yield from (waiting[0]._replace(step=step) for step in copying.copy_together(pairs))
        del waiting[:], pairs[:]

    for work in works:
        if not isinstance(work.step, Moves):
            yield from flush()
            yield work
        elif work.step.pairs:
            if not {to.buffer for to, _ in pairs}.isdisjoint(source.buffer for _, source in work.step.pairs):
                yield from flush()
            waiting.append(work)
            pairs += work.step.pairs
    yield from flush()
