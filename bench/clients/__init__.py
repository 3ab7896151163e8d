"""Real programs written for onnxruntime, run unmodified through the drop-in."""
