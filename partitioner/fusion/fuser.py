"""What every fusion works with: questions about the placed graph, and the one way to change it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from cpu_ep.domains import OWN
from cpu_ep.dtypes import FLOATS

from ..graph.builder import NodeBuilder
from ..graph.editing import Editor, release, set_type
from ..graph.nodes import (
    EXACT,
    SOURCES,
    describe,
    dtype,
    is_loop,
    is_one_of,
    origin,
    rank,
    reads_only_shapes,
    standard_domain,
)
from ..graph.report import Declined
from ..graph.weights import computed, derived, stored
from ..inference.infer import Inference
from ..placement.copies import reads_on_device
from ..placement.provider import Claim, Provider, Refusal
from ..placement.roles import Placement, Role


def scalar(value: ir.Value | None, beside: ir.Value) -> float | None:
    """The constant's one number, if broadcasting it with `beside` adds no axis."""
    array = stored(value)
    return (
        computed(array).item() if array is not None and array.size == 1 and array.ndim <= (rank(beside) or 0) else None
    )


def is_widening_cast(node: ir.Node | None) -> bool:
    if node is None or (node.domain, node.op_type) != ("", "Cast"):
        return False
    source, result = dtype(node.inputs[0]), dtype(node.outputs[0])
    return source in FLOATS and result in FLOATS and source.itemsize < result.itemsize


class Fuser:
    def __init__(self, graph: ir.Graph, placements: dict[ir.Node, Placement], provider: Provider) -> None:
        self.graph, self.placements, self.provider = graph, placements, provider
        self.editor = Editor(graph)
        self.declined: list[Declined] = []
        for node in reversed(graph):
            self._mark_if_shape_only(node)

    def on_gpu(self, node: ir.Node) -> bool:
        return self.placements[node].role is Role.GPU

    def is_live(self, node: ir.Node) -> bool:
        return node.graph is not None and not self.placements[node].shape_only

    def nodes(self, *op_types: str) -> Iterator[ir.Node]:
        """The standard nodes of these types, less those that a fusion has replaced meanwhile."""
        found = [node for node in self.graph if node.op_type in op_types and not standard_domain(node)]
        return filter(self.is_live, found)

    def formula(self, node: ir.Node | None) -> object:
        claim = self.placements[node].claim if node else None
        return claim.formula if claim else None

    def readers(self, value: ir.Value) -> list[ir.Node]:
        """The nodes that need its elements, not just its shape."""
        return list({node: None for node, index in value.uses() if self._reads(node, index)})

    def _reads(self, node: ir.Node, index: int) -> bool:
        if reads_only_shapes(node):
            return False
        placement = self.placements[node]
        return not (placement.shape_only and reads_on_device(placement, index))

    def only_reader(self, value: ir.Value, *op_types: str) -> ir.Node | None:
        """If it has one reader, of one of these standard types and on the GPU, and is no output."""
        readers = self.readers(value)
        if len(readers) != 1 or value.is_graph_output():
            return None
        return readers[0] if is_one_of(readers[0], op_types) and self.on_gpu(readers[0]) else None

    def escapes(self, value: ir.Value, nodes: Sequence[ir.Node]) -> bool:
        for node, index in value.uses():  # asked of every value, so it has no generator
            if node not in nodes and self._reads(node, index):
                return True
        return value.is_graph_output()

    def builder(self, source: ir.Node) -> NodeBuilder:
        """Writes typed nodes for `commit`."""
        return NodeBuilder(self.editor, source, infer=Inference().visit)

    def own(
        self, op_type: str, inputs: Sequence[ir.Value | None], named_after: ir.Node, outputs: int = 1, **attributes: Any
    ) -> ir.Node:
        """One of our own operators for `commit`, typed by its rule. An attribute may be any Python object."""
        options = {key: ir.Attr(key, ir.AttributeType.UNDEFINED, x) for key, x in attributes.items()}
        op = self.builder(named_after)
        op.add(op_type, inputs, options, outputs, domain=OWN, name=named_after.name)
        return op.made[0]

    def make(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        like: Sequence[ir.Value],
        named_after: ir.Node,
        *,
        domain: str = "",
        version: int | None = None,
        **attributes: Any,
    ) -> ir.Node:
        """An operator of ONNX or onnxruntime for `commit`, with outputs of the types and shapes of `like`."""
        op = NodeBuilder(self.editor, named_after, version=version)
        outputs = op.add(op_type, inputs, attributes, len(like), domain=domain, name=named_after.name)
        for output, model in zip(outputs, like):
            set_type(output, model.dtype or ir.DataType.UNDEFINED, model.shape)
        return op.made[0]

    def remake(self, node: ir.Node, inputs: Sequence[ir.Value | None], like: Sequence[ir.Value]) -> ir.Node:
        """The same operator on other inputs."""
        made = self.make(node.op_type, inputs, like, node, domain=node.domain, version=node.version)
        made.attributes.update(node.attributes)
        return made

    def reclaim(self, node: ir.Node) -> None:
        """After a change of its types that the provider is known to accept."""
        claim = self.provider.claim(node)
        assert isinstance(claim, Claim), claim
        self.placements[node] = replace(self.placements[node], claim=claim)

    def cast(self, x: ir.Value, to: ir.DataType, named_after: ir.Node, made: list[ir.Node]) -> ir.Value:
        """x in another type. A constant is converted now; a Cast that is needed is added to `made`."""
        if x.dtype == to:
            return x
        if (weight := stored(x)) is not None:
            converted = derived(lambda array: array.astype(to.numpy()), [weight], weight.shape, to.numpy())
            return self.editor.constant(converted, f"{x.name}_{to.name.lower()}")
        made.append(node := self.make("Cast", [x], [x], named_after, to=to))
        node.outputs[0].dtype, node.name = to, f"Cast_{node.outputs[0].name}"
        return node.outputs[0]

    def decline(self, fusion: str, node: ir.Node, reason: str) -> None:
        self.declined.append(Declined(fusion, origin(node)[0], reason))

    def commit(
        self,
        fusion: str,
        sources: Sequence[ir.Node],
        made: Sequence[ir.Node],
        replacements: Mapping[ir.Value, ir.Value],
        before: ir.Node | None = None,
        staying: Collection[ir.Node] = (),
    ) -> bool:
        """Puts `made` in the graph, by default where the last source is, or else declines with a reason.

        Sources stay for as long as something else needs them, so nothing is ever lost. Those `staying` come before
        `made`, and go on reading the old values, for their shapes.
        """
        if any(EXACT in node.meta for node in sources):
            for node in made:
                node.meta[EXACT] = True
        stray = next((node for node in sources if not self.on_gpu(node)), None)
        refusal = stray and f"{describe(stray)} runs on the CPU ({self.placements[stray].reason})"
        refusal = refusal or self.insert(made, before or sources[-1], f"fused: {fusion}")
        if refusal:
            for node in made:
                node.resize_inputs(0)
            self.decline(fusion, sources[-1], refusal)
            return False
        names = {name: None for node in sources for name in node.meta.get(SOURCES) or [origin(node)[0]]}
        for node in made:
            if node.domain or len(made) == 1:
                node.meta[SOURCES] = list(names)
        for old, new in replacements.items():
            assert old.dtype in (None, new.dtype), f"{fusion} gives {new.dtype} for {old.dtype}"
            if old.shape is not None:
                new.shape = old.shape  # it is the same tensor, and a rule may know less of it
            kept = [(node, index) for node, index in old.uses() if node in staying]
            self.editor.replace(old, new)
            for node, index in kept:
                node.replace_input_with(index, old)
        self.release(*(old.producer() for old in replacements))
        return True

    def insert(self, made: Sequence[ir.Node], before: ir.Node, reason: str) -> str:
        """Returns why the provider refuses one of them, or else nothing."""
        before.prepend(made)  # a node needs its graph to know its opset
        answers = [self.provider.claim(node) for node in made]
        for node, answer in zip(made, answers):
            if isinstance(answer, Refusal):
                self.graph.remove(made)
                return answer.reason
            self.placements[node] = Placement(Role.GPU, reason, answer)
        return ""

    def release(self, *nodes: ir.Node | None) -> None:
        """Removes those that nothing reads any more, then their producers, and so on."""
        for removed in release([node.outputs[0] for node in nodes if node], self._mark_if_shape_only):
            del self.placements[removed]

    def _mark_if_shape_only(self, node: ir.Node) -> bool:
        placement = self.placements[node]
        if placement.role is not Role.GPU or placement.shape_only or is_loop(node):  # a Loop's shapes need its work
            return False
        for x in node.outputs:
            if self.escapes(x, ()):
                return False
        self.placements[node] = replace(placement, shape_only=True, reason="launches nothing: only its shape is read")
        return True
