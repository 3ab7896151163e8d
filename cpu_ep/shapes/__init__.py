"""ONNX's shape rules, shared by the NumPy kernels and the GPU lowerings. Each raises ValueError on a misfit."""
