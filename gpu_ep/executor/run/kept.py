"""The results of plans' prologues (plan/prologue.py), kept for the sizes that come again."""

from collections import OrderedDict, deque
from dataclasses import dataclass

from cpu_ep.shapes.size import power_of_two_above

from ...lowering.tensor import BYTE
from ..memory.context import ExecutionContext
from ..memory.device_tensor import DeviceTensor
from ..plan.plan import Instance, Plan
from ..plan.prologue import MOST_KEPT_BYTES

MOST_RESULTS, _MOST_BYTES = 16, 2 * MOST_KEPT_BYTES  # beside the latest; the least recently used goes first
_LEAST_BYTES = 4 << 10


@dataclass(slots=True)
class Kept:
    memory: DeviceTensor
    key: object  # the plan, and the sizes that its prologue reads
    is_filled: bool = False


class KeptResults:
    """Those of one stretch of GPU work.

    New sizes overwrite the latest results, so that traffic which never repeats takes one block, at one address. Sizes
    get a block of their own when they come again soon.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._latest: Kept | None = None
        self._repeated = OrderedDict[object, Kept]()
        self._overwritten = deque[object](maxlen=MOST_RESULTS)

    def find(self, plan: Plan, instance: Instance, context: ExecutionContext) -> Kept:
        key, latest = (plan, plan.prologue_sizes(instance.sizes)), self._latest
        if found := self._repeated.get(key):
            self._repeated.move_to_end(key)
            return found
        if latest and latest.key == key:
            return latest
        if key in self._overwritten:
            self._overwritten.remove(key)
            return self._add(Kept(_allocate(instance, context), key))
        if latest:
            self._overwritten.append(latest.key)
        is_large_enough = latest and latest.memory.nbytes >= instance.kept_bytes
        self._latest = Kept(latest.memory if latest and is_large_enough else _allocate(instance, context), key)
        return self._latest

    def _add(self, kept: Kept) -> Kept:
        repeated = self._repeated
        repeated[kept.key] = kept
        while len(repeated) > MOST_RESULTS or sum(each.memory.nbytes for each in repeated.values()) > _MOST_BYTES:
            repeated.popitem(last=False)
        return kept


def _allocate(instance: Instance, context: ExecutionContext) -> DeviceTensor:
    """With room to grow, unless memory has been short."""
    nbytes = instance.kept_bytes
    return context.empty((nbytes if context.is_short else max(power_of_two_above(nbytes), _LEAST_BYTES),), BYTE)
