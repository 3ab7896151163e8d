"""Operators that are defined by what they expand to at load: onnxruntime's own, and some large standard ones.

Both providers then run them with no kernel of their own, and fusion finds in them what it finds in any other model.
"""

from cpu_ep.registry import import_families

from .builder import EXPANSIONS
from .replace import expand

import_families(__name__)

__all__ = ["EXPANSIONS", "expand"]
