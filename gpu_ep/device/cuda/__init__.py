"""The real device: CuPy, NVRTC, cuBLASLt and cuDNN."""
