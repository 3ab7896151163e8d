"""Chains that pass through views, gathers and pads, as a tree from which a provider generates one kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cpu_ep.dtypes import DType

from ..placement.provider import Claim
from .chain import Input

CHAIN = "FusedElementwise"  # its attribute `chain` has the steps
VIEW = "view"  # its claim's lowering gives the same elements through other strides
SELECT = "select"  # a Gather of one index that the host knows
MAX_RANK = 8


@dataclass(frozen=True)
class Term:
    """A node of the tree. Its operands are the node's inputs: other terms, or inputs of the fused node."""

    kind: str  # one of the above, or else the node's operator
    operands: Sequence[Term | Input | None]
    dtype: DType
    rank: int
    attributes: Mapping[str, Any] = field(default_factory=dict)
    label: str = ""  # names the node in an error
    claim: Claim | None = None
    output: int = 0  # which of the node's
