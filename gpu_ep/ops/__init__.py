"""From nodes to launches, one module for each family of operators. Importing it registers the lowerings."""

from . import attention, conv, creation, elementwise, indexing, linear, movement, normalization, pool, reduce, rotary

__all__ = [
    "attention",
    "conv",
    "creation",
    "elementwise",
    "indexing",
    "linear",
    "movement",
    "normalization",
    "pool",
    "reduce",
    "rotary",
]
