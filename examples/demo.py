"""Embeds a few sentences with MiniLM, and shows their similarity, the placement and the copies."""

from __future__ import annotations

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import gpu_ep
from gpu_ep.cli.tables import describe_device, placement_summary, print_copies, print_counts

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat is asleep on the sofa.",
    "The kitten naps on the couch.",
    "Interest rates rose again in March.",
    "The central bank made borrowing more expensive.",
]


def open_best_session(path: str) -> gpu_ep.InferenceSession:
    for device in ("cuda", "emulated"):
        try:
            return gpu_ep.InferenceSession(path, providers=[("CUDAExecutionProvider", {"device": device})])
        except gpu_ep.EPFail as error:
            print(f"Not using the {device} device: {error.__cause__}")
    return gpu_ep.InferenceSession(path, providers=["CPUExecutionProvider"])


def main() -> None:
    print(f"Fetching {REPOSITORY} (90 MB the first time)")
    try:
        model, vocabulary = (hf_hub_download(REPOSITORY, file) for file in ("onnx/model.onnx", "tokenizer.json"))
    except OSError as error:
        sys.exit(f"The download failed: {error}")
    tokenizer = Tokenizer.from_file(vocabulary)
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(SENTENCES)
    feeds = {
        "input_ids": np.array([each.ids for each in encoded]),
        "attention_mask": np.array([each.attention_mask for each in encoded]),
        "token_type_ids": np.array([each.type_ids for each in encoded]),
    }

    session = open_best_session(model)
    print(f"Running on {describe_device(session)}\n")
    for _ in range(3):  # from its second run, a shape is one graph launch
        (tokens,) = session.run(None, feeds)

    embeddings = (tokens * feeds["attention_mask"][..., None]).sum(1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    print("Cosine similarity:")
    for sentence, similarities in zip(SENTENCES, embeddings @ embeddings.T):
        print("  " + " ".join(f"{each:5.2f}" for each in similarities), sentence, sep="   ")

    print(f"\nPlaced: {placement_summary(session._loaded.report)}")
    print_copies(session._loaded.report)
    assert session.last_run is not None
    print_counts(session.last_run)
    print(f"\nFor each node's place and its reason: .venv/bin/gpu-ep explain hf:{REPOSITORY}/onnx/model.onnx")


if __name__ == "__main__":
    main()
