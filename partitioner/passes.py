"""Every pass over the graph, by stage and in order. A session runs them around placement; saving runs some of them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass

from .fusion.activations import fuse_activations
from .fusion.attention import fuse_attention
from .fusion.convolutions import fuse_convolutions
from .fusion.deformable_attention import fuse_deformable_attention
from .fusion.dimensions import fuse_dimensions
from .fusion.distances import fuse_distances
from .fusion.dynamic_quantization import fuse_dynamic_quantization
from .fusion.elementwise import fuse_elementwise
from .fusion.fuser import Fuser
from .fusion.half import convert_to_half
from .fusion.indexed_chains import fuse_indexed_chains
from .fusion.integer_epilogues import fuse_integer_epilogues
from .fusion.integer_layers import fuse_integer_layers
from .fusion.integer_pools import fuse_integer_pools
from .fusion.masked_scatters import fuse_masked_scatters
from .fusion.matmul import fuse_matmuls
from .fusion.norm_chains import fuse_norm_chains, postpone_expands
from .fusion.norms import fuse_norms
from .fusion.parallel_convolutions import merge_convolutions
from .fusion.portable import fuse_portably, norm_nodes, unplaced_fuser
from .fusion.ranges import fuse_ranges
from .fusion.residuals import fuse_residuals
from .fusion.rope import fuse_rope
from .fusion.rotary import fuse_rotary
from .fusion.shared_chains import fuse_shared_chains
from .fusion.squeeze_excite import fuse_squeeze_excite
from .graph.nodes import origin, reads_only_shapes
from .graph.report import Declined, Rewritten
from .graph.stages import Observer, unobserved
from .layout.candidates import Policy
from .layout.channels_last import wrap_in_transposes
from .layout.optimizer import optimize_transposes
from .removals import Removals
from .rewrite.assignments import find_assignments
from .rewrite.dead_nodes import remove_dead_nodes
from .rewrite.duplicates import remove_duplicates
from .rewrite.early_shapes import read_shapes_early
from .rewrite.einsum import decompose_einsums
from .rewrite.empty_bins import define_empty_phases
from .rewrite.exact_matmuls import mark_angles, mark_classical
from .rewrite.expert_weights import lay_out_experts
from .rewrite.fold_constants import fold_constants
from .rewrite.fold_into_conv import fold_into_convolutions
from .rewrite.group_norms import restore_group_norms
from .rewrite.nbits_weights import pack_weights
from .rewrite.needless_counts import avoid_needless_counts
from .rewrite.no_ops import simplify_no_ops
from .rewrite.quantized import dequantize_weights
from .rewrite.row_moves import gather_rows
from .rewrite.same_masks import drop_needless_expands


@dataclass
class Context:
    """What the passes over one graph are told, and what they report."""

    model: ir.Model
    saving: bool = False
    optimize: bool = True
    half: bool = False  # precision float16
    tf32: bool = False
    has_gpu: bool = False
    is_claimed: Callable[[ir.Node], bool] = lambda node: False  # by a provider that prefers channels-last
    removals: Removals | None = None  # if the report is to name the nodes that go
    fuser: Fuser = field(init=False)  # once the graph is placed
    removed: Counter[str] = field(default_factory=Counter)  # nodes, by cause
    rewritten: list[Rewritten] = field(default_factory=list)
    declined: list[Declined] = field(default_factory=list)  # before placement
    changed: dict[str, bool] = field(default_factory=dict)  # by pass: whether its last result was true

    @property
    def graph(self) -> ir.Graph:
        return self.model.graph


@dataclass(frozen=True)
class Pass:
    name: str
    apply: Callable[[Context], Any]
    when: Callable[[Context], bool] = lambda context: context.optimize
    removes: str = ""  # the cause under which the report counts the nodes that it removes
    effect: str = ""  # if the report lists the nodes that it returns: what it did to them


def _after(name: str) -> Callable[[Context], bool]:
    """For a pass that has work only if that one says that it changed the graph."""
    return lambda context: context.changed.get(name, False)


def _only_for_a_session(context: Context) -> bool:
    """For a pass whose nodes a saved file could not hold."""
    return context.optimize and not context.saving


def _cancel_transposes(context: Context) -> bool:
    before = len(context.graph)
    optimize_transposes(context.graph, Policy(norm_nodes, context.saving))
    return len(context.graph) < before


def _push_layout_transposes(context: Context) -> None:
    def may_change(node: ir.Node) -> bool:
        return reads_only_shapes(node) or context.is_claimed(node)

    optimize_transposes(context.graph, Policy(norm_nodes, context.saving, layout=True, may_change=may_change))


PASSES = {
    "prepare": [
        Pass("empty_bins", lambda c: define_empty_phases(c.graph),
             effect="a spectrum's bin that is exactly 0 has the phase 0, not NaN"),
        Pass("needless_counts", lambda c: avoid_needless_counts(c.graph),
             effect="it needs no NonZero, and so no read-back"),
        Pass("nbits_weights", lambda c: pack_weights(c.graph, c.optimize), when=lambda c: True),
        Pass("expert_weights", lambda c: lay_out_experts(c.model), when=lambda c: True),
    ],
    "clean_up": [
        Pass("einsums", lambda c: decompose_einsums(c.model, c.saving)),  # some of its nodes are then folded
        Pass("dead_nodes", lambda c: remove_dead_nodes(c.model), removes="unused"),
        Pass("no_ops", lambda c: simplify_no_ops(c.model)),
        Pass("identities", lambda c: IdentityEliminationPass()(c.model), removes="identity"),
        Pass("assignments", lambda c: find_assignments(c.graph), _only_for_a_session, removes="folded"),
        Pass("early_shapes", lambda c: read_shapes_early(c.model)),
        Pass("same_masks", lambda c: drop_needless_expands(c.graph)),
        Pass("fold_constants", lambda c: fold_constants(c.model, sizes_too=True), removes="folded"),
        Pass("assignments", lambda c: find_assignments(c.graph), _only_for_a_session, removes="folded"),  # now constant
        Pass("fold_into_conv", lambda c: fold_into_convolutions(c.model), removes="folded"),
        Pass("group_norms", lambda c: restore_group_norms(c.graph), _only_for_a_session),
        Pass("duplicates", lambda c: remove_duplicates(c.model), removes="duplicate"),
        Pass("dead_nodes", lambda c: remove_dead_nodes(c.model), removes="unused"),
    ],
    "transposes": [
        Pass("transposes", _cancel_transposes, removes="cancelled"),
        # TensorFlow's convolutions have a Transpose before the bias.
        Pass("fold_into_conv", lambda c: fold_into_convolutions(c.model), _after("transposes"), removes="cancelled"),
        Pass("dead_nodes", lambda c: remove_dead_nodes(c.model), _after("transposes"), removes="cancelled"),
    ],
    "dequantize": [
        Pass("dequantize_weights", lambda c: dequantize_weights(c.graph, integer_matmuls=c.has_gpu)),
    ],
    "rows": [
        Pass("row_moves", lambda c: gather_rows(c.graph, c.declined), when=lambda c: c.optimize and c.has_gpu,
             effect="it and the nodes before it only move rows, so they are one Gather"),
        Pass("fold_constants", lambda c: fold_constants(c.model, sizes_too=True), _after("row_moves")),
        Pass("dead_nodes", lambda c: remove_dead_nodes(c.model), _after("row_moves")),
    ],
    "tf32": [
        Pass("exact_angles", lambda c: mark_angles(c.graph), when=lambda c: c.tf32,
             effect="it computes angles, so it does not use TF32"),
        Pass("exact_classical", lambda c: mark_classical(c.graph), when=lambda c: c.tf32,
             effect="the model is a classical one, so it does not use TF32"),
    ],
    "after_bodies": [  # for the nodes that only a dead part of a loop's body read
        Pass("dead_nodes", lambda c: remove_dead_nodes(c.model), when=lambda c: True, removes="unused"),
    ],
    "layout_wrap": [
        Pass("channels_last", lambda c: wrap_in_transposes(c.graph, c.is_claimed)),
    ],
    "layout_transposes": [
        Pass("layout_transposes", _push_layout_transposes, _after("channels_last")),
    ],
    "layout_fold": [
        Pass("fold_constants", lambda c: fold_constants(c.model), _after("channels_last")),
        Pass("dead_nodes", lambda c: remove_dead_nodes(c.model), _after("channels_last")),
    ],
    "fusion": [  # a saved file's, in place of all that follow
        Pass("portable_fusions", lambda c: fuse_portably(unplaced_fuser(c.graph))),
        Pass("dead_nodes", lambda c: remove_dead_nodes(c.model)),
    ],
    "gpu_fusion": [
        Pass("integer_layers", lambda c: fuse_integer_layers(c.fuser)),
        Pass("integer_pools", lambda c: fuse_integer_pools(c.fuser)),
        Pass("activations", lambda c: fuse_activations(c.fuser)),
        Pass("squeeze_excite", lambda c: fuse_squeeze_excite(c.fuser)),
        Pass("parallel_convolutions", lambda c: merge_convolutions(c.fuser)),
        Pass("convolutions", lambda c: fuse_convolutions(c.fuser)),
        Pass("deformable_attention", lambda c: fuse_deformable_attention(c.fuser)),
        Pass("ranges", lambda c: fuse_ranges(c.fuser)),
        Pass("distances", lambda c: fuse_distances(c.fuser)),
        Pass("attention", lambda c: fuse_attention(c.fuser)),
        Pass("matmuls", lambda c: fuse_matmuls(c.fuser, c.half)),  # before the norms, which would take a bias
        Pass("norms", lambda c: fuse_norms(c.fuser)),
        Pass("expanded_lengths", lambda c: postpone_expands(c.fuser)),
        Pass("rope_append", lambda c: fuse_rope(c.fuser)),
        Pass("rotary", lambda c: fuse_rotary(c.fuser)),
        Pass("float16", lambda c: convert_to_half(c.fuser), when=lambda c: c.half),
        Pass("integer_epilogues", lambda c: fuse_integer_epilogues(c.fuser)),
        Pass("dynamic_quantization", lambda c: fuse_dynamic_quantization(c.fuser)),
        Pass("norm_chains", lambda c: fuse_norm_chains(c.fuser)),  # after float16, whose Casts they take in
        Pass("residuals", lambda c: fuse_residuals(c.fuser, c.half)),
        Pass("elementwise", lambda c: fuse_elementwise(c.fuser)),  # it takes what is left, float16's Casts too
        Pass("indexed_chains", lambda c: fuse_indexed_chains(c.fuser)),
        Pass("shared_chains", lambda c: fuse_shared_chains(c.fuser)),
        Pass("masked_scatters", lambda c: fuse_masked_scatters(c.fuser)),
    ],
    "host_fusion": [
        Pass("dimensions", lambda c: fuse_dimensions(c.fuser)),
    ],
}  # fmt: skip
CLEAN_UP = ("clean_up", "transposes")
LAYOUT = ("layout_wrap", "layout_transposes", "layout_fold")


def run_passes(context: Context, *stages: str, after: Observer = unobserved) -> None:
    for stage in stages:
        for each in PASSES[stage]:
            if each.when(context):
                _run(each, context)
        after(stage)


def _run(step: Pass, context: Context) -> None:
    before, watched = len(context.graph), list(context.graph) if context.removals else []
    result = step.apply(context)
    if context.removals:
        context.removals.note_pass(step.name, step.removes, watched)
    context.changed[step.name] = bool(result)
    if step.removes and len(context.graph) < before:
        context.removed[step.removes] += before - len(context.graph)
    if step.effect:
        context.rewritten += [Rewritten(step.name, origin(node)[0], step.effect) for node in result]
