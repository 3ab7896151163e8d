"""Real models with stored inputs, each in a folder of its own. docs/testing.md gives the layout."""

from __future__ import annotations

import json
import os
from pathlib import Path

import numpy as np

from cpu_ep.dtypes import Array

ROOT = Path(os.environ.get("CORPUS") or "~/.cache/gpu-ep-corpus").expanduser()


def model_path(name: str) -> str:
    if not (path := ROOT / name / "model.onnx").exists():
        raise SystemExit(f"there is no {path}; see docs/testing.md")
    return str(path)


def tolerance(name: str, precision: str = "float32") -> float:
    return json.loads((ROOT / name / "meta.json").read_text())["tol"] if precision == "float32" else 2e-2


def stored_feeds(name: str) -> list[dict[str, Array]]:
    return _stored(name, "in:")


def stored_outputs(name: str) -> list[dict[str, Array]]:
    return _stored(name, "out:")


def _stored(name: str, prefix: str) -> list[dict[str, Array]]:
    cases = [np.load(path) for path in sorted((ROOT / name).glob("case*.npz"))]
    return [{key.removeprefix(prefix): case[key] for key in case if key.startswith(prefix)} for case in cases]


def relative_error(got: Array, want: Array) -> float:
    """max|got - want| / max|want|, and infinite for another shape or type, or a NaN."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return float("inf")
    ours, theirs = got.astype(np.float64), want.astype(np.float64)
    error = np.abs(ours - theirs).max(initial=0) / max(np.abs(theirs).max(initial=0), 1e-30)
    return float(np.nan_to_num(error, nan=np.inf))
