"""RNN, GRU and LSTM (recurrent.cu). Both directions run together."""

from collections.abc import Sequence
from typing import Any

from cpu_ep.dtypes import FLOATS, arithmetic_type
from cpu_ep.registry import attributes_of, keywords
from cpu_ep.shapes.axes import Span
from cpu_ep.shapes.recurrent import ACTIVATIONS, BAD_LENGTH, CELLS, Recurrence
from cpu_ep.shapes.size import ceil_div, smallest

from ...lowering.recorder import Recorder
from ...lowering.registry import Lower, NodeInfo, Unsupported, lowering
from ...lowering.steps import Moves, Operand, Step
from ...lowering.structs import Padded, struct
from ...lowering.tensor import Tensor
from ..common.rows import WARP
from ..matmul.gemm import Gemm

_MAX_THREADS, _MAX_HIDDEN, _MAX_WIDTH = 512, 512, 1536
# In one launch, each sequence's block reads all of its R at each step. Beyond these, two launches take less time.
_MAX_BLOCK_BYTES, _MAX_STEP_BYTES = 1 << 20, 32 << 20
_TURNED, _SWAPPED = (0, 2, 1), (1, 0, 2)


@struct("recurrent.cu")
class _Tensors:
    y: Tensor
    h: Tensor
    c: Tensor | None
    inputs: Tensor
    r: Tensor
    bias: Tensor | None
    lengths: Tensor | None
    initial_h: Tensor | None
    initial_c: Tensor | None
    peepholes: Tensor | None


@struct("recurrent.cu")
class _Sizes:
    steps: int
    batch: int
    hidden: int
    directions: int
    rows_per_step: int
    rows_per_sample: int


@struct("recurrent.cu")
class _Activation:
    kind: int
    alpha: float
    beta: float


@struct("recurrent.cu")
class _Rule:
    gates: int
    last_is_backwards: int
    input_forget: int
    resets_first: int
    clip: float
    activations: Padded


def _encode(rule: Recurrence) -> _Rule:
    kinds = list(ACTIVATIONS)
    directions = [
        Padded([_Activation(kind=kinds.index(name), alpha=float(a), beta=float(b)) for name, a, b in each], 3)
        for each in rule.activations
    ]
    return _Rule(
        gates=rule.gates,
        last_is_backwards=rule.backwards[-1],
        input_forget=rule.input_forget,
        resets_first=rule.resets_first,
        clip=float(rule.clip),
        activations=Padded(directions, 2),
    )


class _Layer:
    def __init__(self, node: NodeInfo, rule: Recurrence) -> None:
        self._rule, self._encoded = rule, _encode(rule)
        self._module, self._gemm = node.module("recurrent.cu", T=node.dtype), Gemm(node)
        node.store_as(2, _TURNED)

    def __call__(
        self, recorder: Recorder, x: Tensor, w: Tensor, r: Tensor, *optional: Tensor | None
    ) -> Sequence[Tensor]:
        rule = self._rule
        bias, lengths, first_h, first_c, peepholes = (*optional, *[None] * 5)[:5]
        steps, batch, hidden = rule.sizes(x, w, r, bias, lengths, first_h, first_c, peepholes)
        directions, width = w.shape[:2]
        if rule.batch_first:
            x, first_h, first_c = x.permute(_SWAPPED), *(each and each.permute(_SWAPPED) for each in (first_h, first_c))

        # Rows keep x's order in memory, and directions lie side by side, so the Transposes around a layer are free.
        by_sample = x.strides[1] > x.strides[0]
        rows = recorder.reshape(x.permute(_SWAPPED) if by_sample else x, (1, steps * batch, x.shape[2]))
        inputs = recorder.empty((1, steps * batch, directions * width), x.dtype)
        self._gemm(recorder, inputs, rows, recorder.reshape(w, (1, directions * width, x.shape[2])).permute(_TURNED))
        step_rows, sample_rows = (1, steps) if by_sample else (batch, 1)
        strides = (step_rows * directions * hidden, hidden, sample_rows * directions * hidden, 1)
        y = recorder.empty((steps * batch, directions, hidden), x.dtype).view(
            (steps, directions, batch, hidden), strides
        )

        h, r = recorder.empty((directions, batch, hidden), x.dtype), recorder.dense(r.permute(_TURNED))
        c = recorder.empty(h.shape, x.dtype) if rule.gates == 4 else None
        given = {"bias": bias, "lengths": lengths, "initial_h": first_h, "initial_c": first_c, "peepholes": peepholes}
        tensors = _Tensors(
            y=y, h=h, c=c, inputs=inputs, r=r, **{name: x and recorder.dense(x) for name, x in given.items()}
        )
        sizes = _Sizes(
            steps=steps,
            batch=batch,
            hidden=hidden,
            directions=directions,
            rows_per_step=step_rows,
            rows_per_sample=sample_rows,
        )
        check = recorder.check(BAD_LENGTH) if lengths else (None, 0)
        layer: Sequence[Operand] = (tensors, sizes, self._encoded, *check)
        fits = hidden <= _MAX_HIDDEN and width <= _MAX_WIDTH and r.nbytes <= directions * _MAX_BLOCK_BYTES
        if h.size and fits and batch * r.nbytes <= _MAX_STEP_BYTES:
            threads = smallest(ceil_div(width, WARP) * WARP, _MAX_THREADS)
            recorder.launch(self._module, "whole_sequences", layer, (directions * batch,), (threads,))
        elif h.size:
            self._step_by_step(recorder, layer, h, r, steps)
        states = [h, c] if c else [h]
        if rule.batch_first:
            return [y.permute((2, 0, 1, 3)), *(state.permute(_SWAPPED) for state in states)]
        return [y, *states]

    def _step_by_step(self, recorder: Recorder, layer: Sequence[Operand], h: Tensor, r: Tensor, steps: int) -> None:
        hidden, width = map(int, r.shape[1:])
        products = recorder.empty((*h.shape[:2], width), h.dtype)
        c = recorder.empty(h.shape, arithmetic_type(h.dtype)) if self._rule.gates == 4 else None
        reset_h = recorder.empty(h.shape, h.dtype) if self._rule.resets_first else None
        known: dict[Span, list[Step | Moves]] = {}

        def take_step(step: int, only_into: Tensor | None = None) -> None:
            recorder.launch_threads(self._module, "take_step", (*layer, products, c, only_into, step), h.size)

        def gemm(state: Tensor, columns: Span) -> None:
            """It is the same at every step, so it is worked out once."""
            if columns in known:
                return recorder.extend(known[columns])
            start = len(recorder.steps)
            self._gemm(recorder, products.take(2, columns), state, r.take(2, columns))
            known[columns] = recorder.steps[start:]

        take_step(-1)
        for step in range(steps):
            gemm(h, Span(0, 2 * hidden if reset_h else width))
            if reset_h:
                take_step(step, reset_h)
                gemm(reset_h, Span(2 * hidden, width - 2 * hidden))
            take_step(step)


def _register(op_type: str) -> None:
    @lowering(op_type, since=7, dtypes=FLOATS)
    @attributes_of(keywords(Recurrence))
    def recurrent(node: NodeInfo, **attributes: Any) -> Lower:
        try:
            return _Layer(node, Recurrence(op_type, **attributes))
        except ValueError as error:
            raise Unsupported(f"finds that {error}") from None


for _op_type in CELLS:
    _register(_op_type)
