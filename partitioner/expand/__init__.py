"""Operators that are defined by what they expand to at load: onnxruntime's own, and some large standard ones.

Both providers then run them with no kernel of their own, and fusion finds in them what it finds in any other model.
"""

from . import activations, attention, embedding, grouped_attention, multi_head_attention, norms, products, rotary
from .builder import EXPANSIONS, expand

__all__ = [
    "EXPANSIONS",
    "activations",
    "attention",
    "embedding",
    "expand",
    "grouped_attention",
    "multi_head_attention",
    "norms",
    "products",
    "rotary",
]
