"""Quantises real models, and checks what they gained and lost.

python -m bench.quantized --device cpu
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import gpu_ep
from cpu_ep.dtypes import Array
from gpu_ep.cli.tables import print_table
from gpu_ep.quantization.ranges import METHODS
from tests.support.backends import BACKENDS, explain, open_session, providers
from tests.support.oracle import run_onnxruntime

from . import corpus

Row = tuple[str, str, str, bool]  # what is measured, its value, what it must be, and whether it is


def resnet50(device: str, method: str, output: Path) -> Iterator[Row]:
    """The samples are those that onnxruntime had for resnet50-qdq: two photographs, and their mirror images."""
    model, feeds = corpus.model_path("resnet50"), corpus.stored_feeds("resnet50")[1]
    both = feeds["pixel_values"]
    samples = [{"pixel_values": x} for x in (both, both[..., ::-1], both[..., ::-1, :])]
    report = gpu_ep.quantize(model, output, samples, method=method, providers=providers(device))
    (want,) = run_onnxruntime(model, feeds)
    theirs = corpus.relative_error(run_onnxruntime(corpus.model_path("resnet50-qdq"), feeds)[0], want)
    session = open_session(output, device)
    for runner, (got,) in (("onnxruntime", run_onnxruntime(output, feeds)), (device, session.run(None, feeds))):
        error = corpus.relative_error(got, want)
        yield f"resnet50, {method}: error on {runner}", f"{error:.3f}", f"at most {theirs:.3f}", error <= theirs
    copies = len(explain(output).copies) + session.last_run.interior_copies
    yield f"resnet50, {method}: interior copies", str(copies), "0", not copies
    share = report.quantized_bytes / report.original_bytes
    yield f"resnet50, {method}: size", f"{share:.1%}", "under 30%", share < 0.3


def minilm(device: str, bits: int, output: Path) -> Iterator[Row]:
    model, cases, name = corpus.model_path("minilm"), corpus.stored_feeds("minilm"), f"minilm, {bits} bits"
    most, least = {8: (0.3, 0.99), 4: (0.17, 0.9)}[bits]
    report = gpu_ep.quantize(model, output, bits=bits, validation=cases[:1], providers=providers(device))
    share = report.quantized_bytes / report.original_bytes
    yield f"{name}: size", f"{share:.1%}", f"under {most:.0%}", share < most
    session = open_session(output, device)
    if device != "cpu":
        share = session._loaded.device_bytes / open_session(model, device)._loaded.device_bytes
        yield f"{name}: weights on the device", f"{share:.1%}", f"under {most:.0%}", share < most
    want = _tokens([run_onnxruntime(model, feeds) for feeds in cases])
    for runner, runs in (
        ("onnxruntime", [run_onnxruntime(output, feeds) for feeds in cases]),
        (device, [session.run(None, feeds) for feeds in cases]),
    ):
        cosine = (_tokens(runs) * want).sum(1).min()
        yield f"{name}: a token's least cosine on {runner}", f"{cosine:.4f}", f"at least {least}", cosine >= least


def calibrated_minilm(device: str, output: Path) -> Iterator[Row]:
    """Its activations have outliers, so the default bound must leave layers in float."""
    model, cases = corpus.model_path("minilm"), corpus.stored_feeds("minilm")
    gpu_ep.quantize(model, output, cases[1:], providers=providers(device))
    got, want = (_tokens([run_onnxruntime(each, feeds) for feeds in cases]) for each in (output, model))
    cosine = (got * want).sum(1).min()
    yield "minilm, static: a token's least cosine on onnxruntime", f"{cosine:.4f}", "at least 0.99", cosine >= 0.99


def _tokens(runs: list[list[Array]]) -> Array:
    """Of unit length."""
    vectors = np.concatenate([outputs[0].reshape(-1, outputs[0].shape[-1]) for outputs in runs])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=BACKENDS, default="cuda")
    parser.add_argument("--method", nargs="*", choices=METHODS, default=METHODS[:1], help="for resnet50")
    parser.add_argument("--bits", nargs="*", type=int, choices=(4, 8), default=[8], help="for minilm")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "model.onnx")
        rows = [row for method in arguments.method for row in resnet50(arguments.device, method, output)]
        rows += [row for bits in arguments.bits for row in minilm(arguments.device, bits, output)]
        rows += calibrated_minilm(arguments.device, output)
    print_table(("", "found", "expected", ""), ((*texts, "ok" if ok else "FAILED") for *texts, ok in rows))
    return not all(row[-1] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
