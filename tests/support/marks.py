import os

import onnx
import pytest

needs_opset_29 = pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="needs onnx 1.24")
on_softgpu = pytest.mark.skipif(not os.environ.get("SOFTGPU"), reason="needs softgpu, a software CUDA device")
