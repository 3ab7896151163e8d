"""Optimum's feature extraction, with NumPy inputs."""

import sys

import numpy as np
from optimum.onnxruntime import ORTModelForFeatureExtraction
from transformers import AutoTokenizer

TEXTS = ["The kitten naps on the couch.", "Borrowing is dearer."]

if __name__ == "__main__":
    folder, output, *flags = sys.argv[1:]
    provider = "CUDAExecutionProvider" if "--cuda" in flags else "CPUExecutionProvider"
    model = ORTModelForFeatureExtraction.from_pretrained(
        folder, subfolder="onnx", file_name="model.onnx", provider=provider, use_io_binding=False
    )
    inputs = AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="np")
    np.save(output, model(**inputs).last_hidden_state)
