"""Matrix products on cuBLASLt, through ctypes.

The library is column-major, so a row-major y = a b is asked for as y' = b' a': its A is our b, and its B our a.
"""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Callable
from ctypes import CDLL, byref, c_double, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p, sizeof
from typing import Any

from cpu_ep import errors

from ..protocol import Matrix, Memory, Multiply, Product

log = logging.getLogger("gpu_ep")

_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_EPILOGUE_BIAS, _EPILOGUE_ACTIVATIONS = 4, {"": 0, "relu": 2, "gelu_tanh": 32}
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MAX_WORKSPACE, _REDUCTION_SCHEMES, _ALIGNMENT_OF_A = 1, 3, 5
_NO_SPLIT, _SPLIT_IN_COMPUTE_TYPE = 0, 2  # other schemes keep partial sums in float16
_ALGORITHM_ID = 0
_SPLITS_WRONGLY = 66  # NVIDIA's release notes: wrong results on Hopper for some uneven splits of k
_REFUSALS = (7, 15)  # INVALID_VALUE, NOT_SUPPORTED
_LARGEST_SIZE = 2**31 - 1
_CACHED_PRODUCTS = 1024


class _Refused(errors.Fail):
    pass


@functools.cache
def _library() -> CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
    library.cublasLtMatmul.argtypes = [*[c_void_p] * 14, c_size_t, c_void_p]
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise (_Refused if status in _REFUSALS else errors.Fail)(f"cublasLt{name} failed with status {status}")


class _Object:
    """A handle or descriptor, destroyed with its Python object. ctypes passes it as its pointer."""

    def __init__(self, kind: str, *arguments: Any) -> None:
        self._kind, self._as_parameter_ = kind, c_void_p()
        _call(f"{kind}Create", byref(self._as_parameter_), *arguments)
        weakref.finalize(self, getattr(_library(), f"cublasLt{kind}Destroy"), self._as_parameter_).atexit = False

    def set(self, attribute: int, value: Any) -> None:
        _call(f"{self._kind}SetAttribute", self, attribute, byref(value), c_size_t(sizeof(value)))


def _layout(product: Product, matrix: Matrix, rows: int, columns: int) -> _Object:
    stored = (rows, columns) if matrix.transposed else (columns, rows)
    layout = _Object("MatrixLayout", _DATA_TYPES[product.dtype.name], *map(c_int64, (*stored, matrix.leading)))
    if product.batch > 1:
        layout.set(_BATCH_COUNT, c_int32(product.batch))
        layout.set(_BATCH_STRIDE, c_int64(matrix.batch_stride))
    return layout


class _Prepared:
    """One product's descriptors and algorithm, which serve every layer of those sizes."""

    def __init__(self, handle: _Object, workspace: Memory, stream: int, product: Product) -> None:
        self._handle, self._workspace, self._stream = handle, workspace, stream
        double = product.dtype.name == "float64"
        compute = _COMPUTE_64F if double else _COMPUTE_TF32 if product.tf32 else _COMPUTE_32F
        scalar = c_double if double else c_float
        self._alpha, self._beta = byref(scalar(product.alpha)), byref(scalar(product.beta if product.c else 0))
        self._operation = _Object("MatmulDesc", compute, _DATA_TYPES["float64" if double else "float32"])
        self._operation.set(_TRANSPOSE_A, c_int32(product.b.transposed))
        self._operation.set(_TRANSPOSE_B, c_int32(product.a.transposed))
        if epilogue := _EPILOGUE_ACTIVATIONS[product.activation] | (_EPILOGUE_BIAS if product.bias_alignment else 0):
            self._operation.set(_EPILOGUE, c_uint32(epilogue))
        if product.bias_alignment:
            # The heuristic reads the bias's alignment off its pointer, so it sees one that is aligned no better.
            self._operation.set(_BIAS_POINTER, c_void_p(workspace.address + product.bias_alignment))
        m, n, k = product.m, product.n, product.k
        matrices = (product.b, product.a, product.c or product.y, product.y)
        self._layouts = [_layout(product, x, *shape) for x, shape in zip(matrices, ((k, n), (m, k), (m, n), (m, n)))]

        preference = _Object("MatmulPreference")
        preference.set(_MAX_WORKSPACE, c_size_t(workspace.nbytes))
        for offset, matrix in enumerate(matrices):
            preference.set(_ALIGNMENT_OF_A + offset, c_uint32(matrix.alignment))
        self._algorithm = (c_int64 * 12)()  # a heuristic's result, which begins with the algorithm
        if self._choose(preference, _SPLIT_IN_COMPUTE_TYPE) == _SPLITS_WRONGLY:
            self._choose(preference, _NO_SPLIT)

    def _choose(self, preference: _Object, schemes: int) -> int:
        """Asks the heuristic, which times nothing, and returns the algorithm's number."""
        preference.set(_REDUCTION_SCHEMES, c_uint32(schemes))
        found, number = c_int32(), c_int32()
        query = (self._handle, self._operation, *self._layouts, preference)
        _call("MatmulAlgoGetHeuristic", *query, 1, self._algorithm, byref(found))
        if not found.value:
            raise _Refused("cuBLASLt has no algorithm")
        written = byref(c_size_t())
        _call("MatmulAlgoConfigGetAttribute", self._algorithm, _ALGORITHM_ID, byref(number), c_size_t(4), written)
        return number.value

    def __call__(self, y: int, a: int, b: int, c: int, bias: int) -> bool:
        if bias:
            self._operation.set(_BIAS_POINTER, c_void_p(bias))
        b_layout, a_layout, c_layout, y_layout = self._layouts
        try:
            _call(
                "Matmul", self._handle, self._operation,
                self._alpha, b, b_layout, a, a_layout, self._beta, c or y, c_layout, y, y_layout,
                self._algorithm, self._workspace.address, self._workspace.nbytes, self._stream,
            )  # fmt: skip
        except _Refused:
            return False
        return True


def _prepare(handle: _Object, workspace: Memory, stream: int, product: Product) -> Multiply | None:
    sizes = (product.batch, product.m, product.n, product.k, product.y.leading, product.a.leading, product.b.leading)
    if product.dtype.name not in _DATA_TYPES or max(sizes) > _LARGEST_SIZE:
        return None
    try:
        return _Prepared(handle, workspace, stream, product)
    except _Refused as refusal:
        log.info("our own kernel computes %s: %s", product, refusal)
        return None


class CublasLt:
    """A handle and a workspace, for one stream."""

    def __init__(self, stream: int, workspace: Memory) -> None:
        prepare = functools.partial(_prepare, _Object(""), workspace, stream)
        self.prepare: Callable[[Product], Multiply | None] = functools.lru_cache(_CACHED_PRODUCTS)(prepare)


def open_cublaslt(stream: int, capability: int, allocate: Callable[[int], Memory]) -> CublasLt | None:
    try:
        _library()
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        log.warning("cuBLASLt cannot be loaded, so matrix products are much slower; install a cuda extra (%s)", cause)
        return None
    return CublasLt(stream, allocate((32 if capability >= 90 else 4) << 20))  # the sizes that NVIDIA advises
