"""fastembed, as its users write it. It takes CUDA by itself when that is available."""

import sys

import numpy as np
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

NAME = "Xenova/all-MiniLM-L6-v2"
TEXTS = ["A cat is asleep on the sofa.", "Interest rates rose again in March, for the third time.", "Hello"]

if __name__ == "__main__":
    folder, output = sys.argv[1:]
    TextEmbedding.add_custom_model(NAME, PoolingType.MEAN, normalization=True, sources=ModelSource(hf=NAME), dim=384)
    np.save(output, list(TextEmbedding(NAME, specific_model_path=folder).embed(TEXTS, batch_size=2)))
