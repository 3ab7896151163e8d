"""The stages in order: load, clean up, ask the provider, change the layout, place, fuse, insert copies."""

import functools
import gc
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal

import onnx_ir as ir

from cpu_ep import errors

from .fusion.fuser import Fuser
from .graph.nodes import LOOP_END, SOURCES, is_choice, is_loop, origin
from .graph.report import Condition, PlacedNode, Report
from .graph.signature import Signature
from .graph.sizes import describe_type
from .graph.stages import on_change, unobserved
from .loading.load import MERGED, load
from .loading.options import ReadOptions
from .loading.read import Source, describe_source
from .passes import CLEAN_UP, LAYOUT, Context, run_passes
from .placement.bodies import PLACED, all_graphs, place_body, place_in_body
from .placement.copies import Placements, insert_copies, is_made_on_device, reads_on_device
from .placement.counting import split_counting
from .placement.cpu_preferred import place
from .placement.predicates import Predicate, node_predicates
from .placement.provider import Claim, Provider, Refusal
from .placement.recompute import recompute_for_gpu
from .placement.roles import Placement, Role
from .removals import Removals
from .saving.save import save

UNFORESEEN = "it is malformed in a way that no check foresaw, or has met a fault in gpu-ep"


@dataclass(frozen=True)
class Settings:
    optimize: bool = True
    half: bool = False  # precision float16
    tf32: bool = False
    greedy: bool = False  # the baseline: no traversal, and no values passed as arguments
    cpu: frozenset[str] = frozenset()  # operators and nodes to treat as having no GPU kernel
    dims: Mapping[str, int] = field(default_factory=dict)
    overridden: frozenset[str] = frozenset()  # inputs with a default that will be fed
    reading: ReadOptions = field(default_factory=ReadOptions)
    debug_layout: bool = False  # saves the model after each step of the layout transformation
    names_removed: bool = False  # fills in the report's `removed_nodes`, which takes time


@dataclass(frozen=True)
class Partition:
    graph: ir.Graph  # sorted, with its Memcpy nodes; inputs and outputs are in the signature's order
    placements: Mapping[ir.Node, Placement]
    signature: Signature
    report: Report


def partition(source: Source, provider: Provider | None, settings: Settings) -> Partition:
    """With no provider, everything runs on the CPU."""
    try:
        with _collector_paused():
            return _partition(source, provider, settings)
    except errors.Error:
        raise
    except MemoryError as error:
        raise errors.Fail(f"cannot load {describe_source(source)}: out of host memory ({error})") from None
    except (*errors.OPERAND_ERRORS, AssertionError, AttributeError, RecursionError) as error:
        raise errors.InvalidGraph(f"cannot load {describe_source(source)}: {UNFORESEEN} ({error!r})") from error


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A graph is many small objects that stay alive. Searching them for cycles again and again would free nothing."""
    with ExitStack() as stack:
        if gc.isenabled():  # else the program, or a load in another thread, turns it on again
            stack.callback(gc.enable)
            gc.disable()
        yield


def _partition(source: Source, provider: Provider | None, settings: Settings) -> Partition:
    merge = settings.optimize and not settings.cpu  # which may name a duplicate
    removals = Removals() if settings.names_removed else None
    on_read = removals.note_file if removals else None
    model, signature = load(
        source, settings.dims, settings.overridden, options=settings.reading, merge_nodes=merge, on_read=on_read
    )
    graph = model.graph
    everything = [node for each in all_graphs(graph) for node in each] if settings.cpu or removals else []
    if removals:
        removals.note_loaded(everything, model.meta[MERGED])
    if unknown := settings.cpu - {name for node in everything for name in _names(node)}:
        raise errors.InvalidArgument(
            f"cannot keep '{min(unknown)}' on the CPU: expected the name of a node of the model, or one of its "
            f"operators ({', '.join(sorted({origin(node)[1] for node in everything}))})"
        )
    placements, report = _stages(model, provider, settings, removals)
    if removals:
        report.removed_nodes.extend(removals.removed())
    report.feeds.extend(
        port.name
        for port, value in zip(signature.inputs, graph.inputs)
        if any(reads_on_device(placements[reader], index) for reader, index in value.uses())
    )
    report.fetches.extend(
        port.name for port, value in zip(signature.outputs, graph.outputs) if is_made_on_device(value, placements)
    )
    return Partition(graph, placements, signature, report)


def _stages(
    model: ir.Model,
    provider: Provider | None,
    settings: Settings,
    removals: Removals | None,
    loop: ir.Node | None = None,
) -> tuple[Placements, Report]:
    """Of the main graph, or of the body of `loop`."""
    graph, traverse = model.graph, not settings.greedy
    context = Context(
        model, optimize=settings.optimize, half=settings.half, tf32=settings.tf32, has_gpu=provider is not None
    )
    context.removals = removals
    if merged := model.meta.get(MERGED):
        context.removed["duplicate"] = len(merged)
    run_passes(context, "prepare", *CLEAN_UP, "dequantize")
    if context.changed.get("dequantize_weights"):
        run_passes(context, *CLEAN_UP)
    run_passes(context, "rows", "tf32")
    for node in filter(is_loop, graph):
        inner = provider if settings.cpu.isdisjoint(_names(node)) else None
        quiet = replace(settings, debug_layout=False)
        place_body(node, functools.partial(_stages, provider=inner, settings=quiet, removals=removals, loop=node))
    if any(map(is_loop, graph)):
        run_passes(context, "after_bodies")

    answers = _lay_out_and_ask(context, provider, settings)
    placements = place_in_body(loop, answers, traverse=traverse) if loop else place(graph, answers, traverse=traverse)
    if loop or any(is_loop(node) or is_choice(node) for node in graph):
        recompute_for_gpu(graph, answers, placements)
    if provider:
        split_counting(graph, placements, provider)
        context.fuser = Fuser(graph, placements, provider)
        run_passes(context, "gpu_fusion")
    predicates = node_predicates(graph)
    rows = {x: _placed_node(x, placements[x], predicates[x]) for x in graph if LOOP_END not in x.meta}
    if removals:
        removals.note_alive(rows)
    if provider:
        run_passes(context, "host_fusion")  # after the report: it changes nothing that a user could act on
    copies, arguments = insert_copies(graph, placements, greedy=settings.greedy, fetches_outputs=loop is None)
    declined = context.declined + context.fuser.declined if provider else []
    report = Report([], copies, [], [], arguments, declined, dict(context.removed), context.rewritten)
    for node, row in rows.items():
        report.nodes.append(row)
        if is_loop(node):
            report.include(node.meta[PLACED].report)
    return placements, report


def _lay_out_and_ask(context: Context, provider: Provider | None, settings: Settings) -> dict[ir.Node, Claim | Refusal]:
    answers: dict[object, Claim | Refusal] = {}

    def ask(node: ir.Node) -> Claim | Refusal:
        """The transformation replaces a node or rewires it, and changes it in no other way."""
        if (key := (node, node.inputs)) not in answers:
            answers[key] = _ask(provider, node, settings.cpu)
        return answers[key]

    def save_step(stage: str) -> None:
        save(context.model, f"post_layout_transform_step_{LAYOUT.index(stage) + 1}.onnx")

    if provider and provider.prefers_nhwc and settings.optimize and "Transpose" not in settings.cpu:
        after = on_change(context.graph, save_step) if settings.debug_layout else unobserved
        context.is_claimed = lambda node: isinstance(ask(node), Claim)
        run_passes(context, *LAYOUT, after=after)
    return {node: ask(node) for node in context.graph}


def _placed_node(node: ir.Node, placement: Placement, predicate: Predicate) -> PlacedNode:
    conditions = " and ".join(f"'{value.name}' is {str(wanted).lower()}" for value, wanted in predicate)
    device: Literal["gpu", "cpu"] = "gpu" if placement.role is Role.GPU else "cpu"
    return PlacedNode(
        node.name or "",
        node.op_type,
        device,
        f"{placement.reason}; only if {conditions}" if predicate else placement.reason,
        node.meta.data.get(SOURCES, []),
        inputs=[value.name or "" for value in node.inputs if value is not None and value.const_value is None],
        outputs={value.name: describe_type(value) for value in node.outputs if value.name},
        shape_arithmetic=placement.role is Role.SHAPE,
        body=len(node.meta[PLACED].report.nodes) if is_loop(node) else 0,
        only_if=[Condition(value.name or "", wanted) for value, wanted in predicate],
    )


def _names(node: ir.Node) -> tuple[str | None, ...]:
    return node.op_type, node.name, *origin(node)


def _ask(provider: Provider | None, node: ir.Node, kept_on_cpu: frozenset[str]) -> Claim | Refusal:
    if provider is None and kept_on_cpu:
        return Refusal("its loop, or the whole session, runs there", "run that on the GPU")
    if provider is None:
        return Refusal("the session uses only the CPU provider", "use the CUDA provider")
    claim: Claim | Refusal = node.meta[PLACED].claim if is_loop(node) else provider.claim(node)
    if not kept_on_cpu or not (names := [name for name in dict.fromkeys(_names(node)) if name in kept_on_cpu]):
        return claim
    remedies = [f"drop --cpu {name}" for name in names] + ([claim.remedy] if isinstance(claim, Refusal) else [])
    return Refusal(f"kept there by --cpu {names[0]}", ", and ".join(remedies))
