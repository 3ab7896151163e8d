"""The real device: CuPy, NVRTC and cuBLASLt."""
