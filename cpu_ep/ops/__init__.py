"""One module for each family of operators. Importing it registers the kernels."""

from . import arithmetic, cast, conv, creation, indexing, linear, movement, normalization, pool, reduce, unary

__all__ = [
    "arithmetic",
    "cast",
    "conv",
    "creation",
    "indexing",
    "linear",
    "movement",
    "normalization",
    "pool",
    "reduce",
    "unary",
]
