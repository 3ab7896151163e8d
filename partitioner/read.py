"""Reading the bytes of a model and of its external tensors."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from cpu_ep import errors
from cpu_ep.dtypes import Array

from .types import graph_protos

Source = str | os.PathLike[str] | bytes


def read_bytes(source: Source) -> bytes:
    try:
        return source if isinstance(source, bytes) else Path(source).read_bytes()
    except OSError as error:
        raise errors.NoSuchFile(f"cannot read '{source!s}': {error.strerror}; expected an ONNX model file") from None


def read_proto(source: Source) -> onnx.ModelProto:
    data, what = read_bytes(source), "the model's bytes" if isinstance(source, bytes) else f"'{os.fspath(source)}'"
    try:
        proto = onnx.ModelProto.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        proto = onnx.ModelProto()
    if not proto.HasField("graph") or not proto.opset_import:
        raise errors.InvalidProtobuf(f"cannot load {what}: expected an ONNX model, but {_what_it_is(data)}")
    texts = (text for graph in graph_protos(proto.graph) for text in _texts(graph))
    if not all(isinstance(text, str) for text in texts):  # protobuf gives bytes for broken UTF-8
        raise errors.InvalidProtobuf(f"cannot load {what}: it is corrupt, with a name that is not text")
    return proto


def _texts(graph: onnx.GraphProto) -> Iterator[object]:
    for node in graph.node:
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
        yield from (attribute.name for attribute in node.attribute)
    for value in (*graph.input, *graph.output):
        yield from (value.name, *(dim.dim_param for dim in value.type.tensor_type.shape.dim))
    yield from (tensor.name for tensor in graph.initializer)


def external_files(source: Source) -> list[str]:
    """The names, relative to the model's folder, of the files that hold its weights."""
    graphs = graph_protos(read_proto(source).graph)
    entries = (entry for graph in graphs for tensor in graph.initializer for entry in tensor.external_data)
    return sorted({entry.value for entry in entries if entry.key == "location"})


def _what_it_is(data: bytes) -> str:
    if not data:
        return "it is empty"
    if data.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer (run `git lfs pull`)"
    return "it is truncated, corrupt or in another format"


class TensorReader:
    """Turns stored tensors into read-only arrays. Each external file is mapped once."""

    def __init__(self, source: Source) -> None:
        self._model = None if isinstance(source, bytes) else Path(source).absolute()
        self._files: dict[str, Array] = {}

    def read(self, tensor: ir.TensorProtocol, name: str | None) -> ir.TensorProtocol:
        try:
            array = self._external(tensor) if isinstance(tensor, ir.ExternalTensor) else tensor.numpy()
            if tensor.dtype == ir.DataType.STRING:
                texts = [each.decode() if isinstance(each, bytes) else each for each in array.ravel().tolist()]
                return ir.Tensor(np.array(texts, object).reshape(array.shape), tensor.dtype, name=name)
            array = np.require(array, requirements="A").view()
            array.flags.writeable = False
            return ir.Tensor(array, tensor.dtype, name=name)
        except (ValueError, TypeError, AssertionError) as error:
            raise errors.InvalidGraph(f"the data of tensor '{name}' does not fit its type and shape: {error}") from None

    def _external(self, tensor: ir.ExternalTensor) -> Array:
        location, start = os.fspath(tensor.location), tensor.offset or 0
        if location not in self._files:
            self._files[location] = self._map(location)
        data = self._files[location][start : start + tensor.nbytes]
        if start < 0 or len(data) < tensor.nbytes or tensor.length not in (None, 0, tensor.nbytes):
            raise ValueError(f"expected {tensor.nbytes} bytes at offset {start} of '{location}'")
        if tensor.dtype.bitwidth < 8:
            return ir.PackedTensor(data, tensor.dtype, shape=tensor.shape).numpy()
        return data.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())

    def _map(self, location: str) -> Array:
        if self._model is None:
            raise errors.InvalidArgument(f"the model keeps weights in '{location}'; load it by its path, not as bytes")
        path = (self._model.parent / location).resolve()
        # In a Hugging Face cache, the model and its data are both links into one folder of blobs.
        if not any(path.is_relative_to(home) for home in (self._model.parent.resolve(), self._model.resolve().parent)):
            raise errors.InvalidGraph(f"external data '{location}' lies outside the model's folder")
        try:
            return np.asarray(np.memmap(path, np.uint8, "r")) if path.stat().st_size else np.empty(0, np.uint8)
        except OSError as error:
            raise errors.NoSuchFile(f"cannot read external data '{path}': {error.strerror}") from None
