"""Adds Snake, the activation x + sin²(ax) / a, and runs a model that uses it. It works without a GPU."""

import numpy as np
import onnx
from numpy.typing import NDArray

import gpu_ep


def snake(x: NDArray[np.float32], *, alpha: float = 1.0) -> NDArray[np.float32]:
    return x + np.sin(alpha * x) ** 2 / alpha


SNAKE = """
extern "C" __global__ void snake(const float* x, float* y, long long n, float alpha) {
    long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    float wave = sinf(alpha * x[i]);
    y[i] = x[i] + wave * wave / alpha;
}
"""

gpu_ep.register_op("com.example", "Snake", numpy=snake, cuda=SNAKE, pure=True)

MODEL = """
<ir_version: 10, opset_import: ["" : 18, "com.example" : 1]>
layer (float[batch, 4] x, float[4, 4] w) => (float[batch, 4] y) {
    hidden = MatMul(x, w)
    y = com.example.Snake<alpha = 0.5>(hidden)
}
"""


def main() -> None:
    session = gpu_ep.InferenceSession(onnx.parser.parse_model(MODEL).SerializeToString())
    x, w = np.random.default_rng(0).normal(size=(2, 4, 4)).astype(np.float32)
    (y,) = session.run(None, {"x": x, "w": w})
    np.testing.assert_allclose(y, snake(x @ w, alpha=0.5), atol=1e-5)
    print(f"Snake agrees with NumPy on {session.get_providers()[0]}: {session.last_run}")


if __name__ == "__main__":
    main()
