"""Saves a model with the rewrites that other runtimes can run too. The rest are applied at every load."""

from __future__ import annotations

import os
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import onnx
import onnx_ir as ir

from cpu_ep import errors

from .fusion.fuser import Fuser
from .fusion.portable import fuse_portably
from .load import DEFAULT, load
from .placement import Placement, Role
from .provider import Claim
from .read import external_files
from .rewrite.dead_nodes import remove_dead_nodes
from .rewrite.pipeline import clean_up
from .signature import Signature
from .types import convert_types, restore_maps

LARGEST_SINGLE_FILE = 1800 << 20  # of weights; protobuf stops at 2 GB


class _Anywhere:
    def claim(self, node: ir.Node) -> Claim:
        return Claim()


def optimize(source: str, dims: Mapping[str, int], rewrite: bool = True) -> tuple[ir.Model, Signature, Counter[str]]:
    """Also returns the operator counts from before the rewrites."""
    model, signature = load(source, dims, for_saving=True)
    graph = model.graph
    before = Counter(node.op_type for node in graph)
    if rewrite:
        clean_up(model)
        fuse_portably(Fuser(graph, dict.fromkeys(graph, Placement(Role.GPU, "", Claim())), _Anywhere()))
        remove_dead_nodes(model)
    for node in graph:
        graph.opset_imports.setdefault(node.domain, 1)
        for value in node.outputs:
            value.shape = None  # another runtime infers its own, and may object to ours
    for value, port in zip(graph.outputs, signature.outputs):
        value.shape = value.shape if port.dims is None else ir.Shape(port.dims)
    for value in graph.inputs:
        if default := value.meta.get(DEFAULT):
            value.const_value = default
            graph.register_initializer(value)
    model.ir_version = max(model.ir_version, 4)  # before, every initializer had to be an input
    return model, signature, before


def save(model: ir.Model, destination: str, source: str) -> None:
    """Large weights go to DESTINATION.data. Nothing appears until all is written."""
    path = Path(destination).absolute()
    data = path.with_name(f"{path.name}.data")
    weights = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    written = [data, path] if weights > LARGEST_SINGLE_FILE else [path]
    originals = [Path(source), *(Path(source).parent / name for name in external_files(source))]
    try:
        if clash := next((x for x in written for y in originals if x.exists() and x.samefile(y)), None):
            raise errors.InvalidArgument(f"'{clash}' is part of the model that is being read; choose another name")
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            if len(written) > 1:
                ir.save(model, Path(folder, path.name), format="protobuf", external_data=data.name)
            else:
                proto = convert_types(ir.serde.serialize_model(model), restore_maps)
                onnx.save(proto, Path(folder, path.name), format="protobuf")
            for each in written:
                os.replace(Path(folder, each.name), each)
    except OSError as error:
        raise errors.Fail(f"cannot write '{destination}': {error.strerror}") from None
