"""Of onnxruntime's tools for transformers, only what programs need in order to run a model."""
