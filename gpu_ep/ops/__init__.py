"""From nodes to launches, one module for each family of operators. Importing it registers the lowerings."""

from . import conv, creation, elementwise, indexing, linear, movement, normalization, pool, reduce

__all__ = ["conv", "creation", "elementwise", "indexing", "linear", "movement", "normalization", "pool", "reduce"]
