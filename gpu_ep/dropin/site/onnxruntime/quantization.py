raise ImportError(
    "onnxruntime.quantization is not part of gpu-ep's drop-in. Quantise the model with `gpu-ep quantize`, or with "
    "onnxruntime in a process of its own; gpu-ep runs the result of either"
)
