"""The domains of operators, besides the standard one."""

OWN = "gpu_ep"  # ours, which loading and fusion make; they are never saved
CALIBRATION = "gpu_ep.calibration"  # ours, with which the quantiser measures a model
MICROSOFT = "com.microsoft"
ML = "ai.onnx.ml"
