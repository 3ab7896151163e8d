"""Loading: a checked, sorted and typed graph, with functions inlined and every constant an initializer."""

import logging
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from cpu_ep import errors
from cpu_ep.dtypes import Array

from ..control.walk import Walk
from ..expand import EXPANSIONS, expand
from ..graph.editing import NAMES, Editor
from ..graph.nodes import all_nodes, describe, find_cpu_kernel, opset, subgraphs
from ..graph.signature import Dims, ModelMetadata, Port, Signature
from ..graph.subgraphs import normalize_subgraphs
from ..graph.types import convert_types, disguise_maps, is_tensor, type_name
from ..inference.custom import bind_custom
from ..inference.infer import Inference
from .check import check_for_cycle, check_graph, check_offsets, check_repeats, require_kernel
from .fallback import last_resort
from .functions import check_extent, inline_functions
from .opsets import import_missing, last_import, merge_imports, require_one_meaning
from .options import ReadOptions
from .read import Source, TensorReader, describe_source, read_proto
from .shrinking import shrink
from .sparse import densify
from .value_layout import swap_value_caches

DEFAULT = "default"  # in an input's `meta`: the initializer that it had
MERGED = "merged"  # in a model's `meta`


def load(
    source: Source,
    dims: Mapping[str, int],
    overridden: Collection[str] = (),
    for_saving: bool = False,
    options: ReadOptions | None = None,
    merge_nodes: bool = False,
    on_read: Callable[[onnx.GraphProto], None] | None = None,
) -> tuple[ir.Model, Signature]:
    """`dims` fixes free dimensions. `overridden` names the inputs with a default that will be fed.

    `for_saving` expands nothing, since the nodes of an expansion are not of the model's opset, and takes no
    default for a constant. `merge_nodes` lets it drop some duplicates, whose names are then in the model's MERGED.
    `on_read` is shown the graph as the file has it.
    """
    options = options or ReadOptions()
    model = _deserialize(source, options, for_saving, merge_nodes, on_read)
    graph = model.graph
    _replace_initializers(graph, options.initializers)
    _read_tensors(graph, reader := TensorReader(source, options))
    check_graph(graph)
    if options.swapped_value_caches:
        swap_value_caches(graph)
    overridable = _separate_defaults(model, overridden, for_saving)
    symbols: dict[str, None] = {}
    for value in graph.inputs:
        if not is_tensor(value) and value.type and "seq" in type_name(value.type):
            value.shape = None  # as in onnxruntime, the tensors in a sequence may have any shapes
        if (declared := Port.of(value).dims) is not None:
            value.shape = ir.Shape(list(_fixed_dims(value, declared, dims, options.denotations)))
            symbols |= dict.fromkeys(dim for dim in declared if isinstance(dim, str))

    promised = [Port.of(value).dims if value.type else None for value in graph.outputs]
    _infer_and_expand(graph, for_saving)
    outputs = [Port.of(value) for value in graph.outputs]
    outputs = [_as_promised(port, shape, bool(dims or options.denotations)) for port, shape in zip(outputs, promised)]
    inputs = tuple(map(Port.of, graph.inputs))
    metadata = ModelMetadata.of(model)
    return model, Signature(inputs, tuple(outputs), overridable, tuple(symbols), metadata, reader.files.paths)


def _fixed_dims(
    value: ir.Value, declared: Dims, by_name: Mapping[str, int], by_denotation: Mapping[str, int]
) -> Iterator[int | str | None]:
    assert value.shape is not None
    for axis, dim in enumerate(declared):
        dim = by_name.get(dim, dim) if isinstance(dim, str) else dim
        size = by_denotation.get(denotation := (value.shape.get_denotation(axis) or "").upper())
        if size is not None and isinstance(dim, int) and dim != size:
            raise errors.InvalidArgument(f"{denotation} is set to {size}, but axis {axis} of '{value.name}' is {dim}")
        yield dim if size is None else size


def _as_promised(port: Port, promised: Dims | None, with_fixed_dims: bool) -> Port:
    """An output has the shape that the model declares, but for the sizes that follow from fixed dimensions."""
    if promised is None:
        return port
    if with_fixed_dims and port.dims is not None and len(port.dims) == len(promised):
        promised = tuple(found if isinstance(found, int) else said for found, said in zip(port.dims, promised))
    return replace(port, dims=promised)


def _infer_and_expand(graph: ir.Graph, for_saving: bool) -> None:
    editor, inference = Editor(graph), Inference()

    def visit_plain(node: ir.Node, keep: bool) -> None:
        if bind_custom(node):
            return
        function = EXPANSIONS.find(node.domain, node.op_type, opset(node))
        with last_resort(node, inference):
            if function and not find_cpu_kernel(node):
                expand(node, function, editor, inference, keep)
            else:
                require_kernel(node)
                inference.visit(node)

    Walk(editor, inference, visit_plain, for_saving).visit(graph)
    graph.meta.pop(NAMES, None)  # closing a subgraph names values without an editor


def _deserialize(
    source: Source,
    options: ReadOptions,
    for_saving: bool,
    merge_nodes: bool,
    on_read: Callable[[onnx.GraphProto], None] | None,
) -> ir.Model:
    proto = read_proto(source)
    check_extent(proto, options.most_inlined)
    if on_read:
        on_read(proto.graph)
    last = last_import(proto)
    merge_imports(proto)
    merged = shrink(proto.graph, merge_nodes)
    try:
        check_repeats(proto)
        check_offsets(proto)
        densify(proto)
        with _quietly():
            model = ir.serde.deserialize_model(convert_types(proto, disguise_maps))
        model.meta[MERGED] = merged
        if model.functions:
            inline_functions(model, for_saving)
        import_missing(model.opset_imports, all_nodes(model.graph))
        if for_saving and last:
            require_one_meaning(model, last)
        _sort_and_name(model.graph)
        _drop_saved_copies(model.graph)
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        normalize_subgraphs(model.graph)
    except errors.NotImplemented:
        raise
    except Exception as error:  # onnx-ir reports a malformed model with many classes, the detail in the first cause
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        detail = (str(cause) or repr(cause)).splitlines()[0][:300]
        raise errors.InvalidGraph(f"cannot load {describe_source(source)}: the model is malformed: {detail}") from None
    return model


@contextmanager
def _quietly() -> Iterator[None]:
    """onnx-ir logs, with the model's names as they are, what we then report as an error or do not mind."""
    log, thread = logging.getLogger("onnx_ir.serde"), threading.get_ident()
    log.addFilter(of_others := lambda record: record.thread != thread)
    try:
        yield
    finally:
        log.removeFilter(of_others)


def _sort_and_name(graph: ir.Graph) -> None:
    try:
        if not _is_sorted(graph):
            graph.sort()
    except ValueError:  # which names no node
        _name_nodes(graph)
        check_for_cycle(graph)
        raise
    _name_nodes(graph)


def _is_sorted(graph: ir.Graph) -> bool:
    """As nearly all files are. Sorting would take far longer."""
    seen = set[ir.Node | None]([None])
    for node in graph:
        if subgraphs(node) or not all(value is None or value.producer() in seen for value in node.inputs):
            return False
        seen.add(node)
    return True


def _name_nodes(graph: ir.Graph) -> None:
    """Reports and errors speak of nodes by name, which ONNX does not require."""
    for index, node in enumerate(all_nodes(graph)):
        node.name = node.name or f"{node.op_type}_{index}"
        while node.outputs and not node.outputs[-1].name and node.op_type != "Split" and not subgraphs(node):
            node.resize_outputs(len(node.outputs) - 1)  # optional outputs that are left out


def _replace_initializers(graph: ir.Graph, given: Mapping[str, Array]) -> None:
    """One set of options may serve several models, so a name that this one lacks is no error."""
    for name in given.keys() & graph.initializers.keys():
        array, own = given[name], graph.initializers[name].const_value
        assert own is not None
        if (array.dtype, array.shape) != (own.dtype.numpy(), own.shape.numpy()):
            raise errors.InvalidArgument(
                f"the added initializer '{name}' is {array.dtype} {list(array.shape)}; "
                f"expected {own.dtype.numpy()} {list(own.shape.numpy())}"
            )
        graph.initializers[name].const_value = ir.Tensor(array, name=name)


def _read_tensors(graph: ir.Graph, reader: TensorReader) -> None:
    for value in graph.initializers.values():
        assert value.const_value is not None
        value.const_value = tensor = reader.read(value.const_value, value.name)
        if not value.is_graph_input():
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
    for node in all_nodes(graph):
        for name, attribute in node.attributes.data.items():
            if attribute.value is None:
                raise errors.InvalidGraph(f"{describe(node)}: attribute '{name}' has no value")
            if attribute.type == ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(name, reader.read(attribute.value, node.name))


def _separate_defaults(model: ir.Model, overridden: Collection[str], for_saving: bool) -> tuple[Port, ...]:
    """Makes each input that has an initializer either a plain input or a plain constant."""
    graph = model.graph
    defaulted = [value for value in graph.inputs if value.const_value is not None]
    ports = tuple(map(Port.of, defaulted)) if model.ir_version >= 4 else ()  # before, all initializers were inputs
    for value in defaulted:
        assert value.name is not None and value.const_value is not None
        if ports and value.dtype != value.const_value.dtype:
            raise errors.Inconsistent(
                f"input '{value.name}' is declared {value.dtype}, but its default is {value.const_value.dtype}"
            )
        if value.name in overridden or (for_saving and ports):
            del graph.initializers[value.name]
            value.meta[DEFAULT], value.const_value = value.const_value, None
        else:
            graph.inputs.remove(value)
            value.type, value.shape = ir.TensorType(value.const_value.dtype), ir.Shape(value.const_value.shape.numpy())
    return ports


def _drop_saved_copies(graph: ir.Graph) -> None:
    """A model that onnxruntime saved on a GPU holds that session's copies. Placement makes its own."""
    for node in all_nodes(graph):
        if node.domain or node.op_type not in ("MemcpyFromHost", "MemcpyToHost"):
            continue
        node.op_type = "Identity"  # which stays to name an output, or to be reported as malformed
        if len(node.inputs) == len(node.outputs) == 1 and node.inputs[0] and not node.outputs[0].is_graph_output():
            assert node.graph is not None
            node.outputs[0].replace_all_uses_with(node.inputs[0])
            node.graph.remove(node, safe=True)
