"""Batch inference on Ray Data, with one session on each GPU of the cluster. It needs `pip install "ray[data]"`.

    python examples/ray_batch.py                          # a small model of its own, on made-up rows
    python examples/ray_batch.py MODEL INPUT OUTPUT       # Parquet in and out; columns are named after the inputs

Ray does all the scheduling. It shows each actor only its own GPU, so no session needs a `device_id`.
"""

from __future__ import annotations

import os
import sys
from collections import Counter
from typing import Any

import numpy as np
import onnx
import ray

import gpu_ep

Batch = dict[str, Any]


class Predictor:
    """Ray makes one for each actor, and calls it for each batch."""

    def __init__(self, model: str | bytes, on_gpu: bool) -> None:
        # With CUDA alone in the list, an actor whose GPU does not work fails, instead of going on slowly.
        provider = "CUDAExecutionProvider" if on_gpu else "CPUExecutionProvider"
        self.session = gpu_ep.InferenceSession(model, providers=[provider])
        self.worker = f"process {os.getpid()} on {self.session.get_providers()[0]}, GPU {ray.get_gpu_ids()}"

    def __call__(self, batch: Batch) -> Batch:
        # A Parquet column of lists arrives as an array of arrays.
        feeds = {port.name: np.stack(batch[port.name]) for port in self.session.get_inputs()}
        outputs = self.session.run(None, feeds)
        named = {port.name: output for port, output in zip(self.session.get_outputs(), outputs)}
        return {**batch, **named, "worker": [self.worker] * len(outputs[0])}


def predict(rows: Any, model: str | bytes, batch_size: int = 256) -> Any:
    """A path must lead to the model on every node; bytes are sent there."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    return rows.map_batches(
        Predictor,
        fn_constructor_args=(model, gpus > 0),
        compute=ray.data.ActorPoolStrategy(size=gpus or 1),
        num_gpus=1 if gpus else 0,
        batch_size=batch_size,
        batch_format="numpy",
    )


MODEL = """
<ir_version: 10, opset_import: ["" : 18]>
scores (float[batch, 4] x) => (float[batch, 4] y) { y = Softmax(x) }
"""


def demonstrate() -> None:
    x = np.random.default_rng(0).normal(size=(4096, 4)).astype(np.float32)
    rows = ray.data.from_numpy(np.split(x, 16)).rename_columns({"data": "x"})
    results = predict(rows, onnx.parser.parse_model(MODEL).SerializeToString()).take_batch(len(x))
    powers = np.exp(results["x"])
    np.testing.assert_allclose(results["y"], powers / powers.sum(1, keepdims=True), rtol=1e-5)
    print(f"{len(powers)} rows agree with NumPy")
    for worker, count in sorted(Counter(results["worker"]).items()):
        print(f"{count} by {worker}")


def main(arguments: list[str]) -> None:
    if len(arguments) not in (0, 3):
        sys.exit(__doc__)
    ray.init()
    if arguments:
        model, source, destination = arguments
        predict(ray.data.read_parquet(source), os.path.abspath(model)).write_parquet(destination)
    else:
        demonstrate()


if __name__ == "__main__":
    main(sys.argv[1:])
