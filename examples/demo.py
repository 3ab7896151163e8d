"""Embeds sentences of different lengths with MiniLM, and shows their similarity, the placement and the copies."""

from __future__ import annotations

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import gpu_ep
from gpu_ep.cli.tables import counted, describe_device, placement_summary, print_copies, print_counts

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat is fast asleep on the old sofa by the window.",
    "The kitten naps on the couch.",
    "Interest rates rose again in March.",
    "The central bank has made borrowing more expensive.",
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
    tokenizer.no_padding()

    session, embeddings = open_best_session(model), np.empty((len(SENTENCES), 384))
    print(f"Running on {describe_device(session)}\n")
    print("Each sentence has its own length, and one plan serves them all:")
    for row, sentence in enumerate(SENTENCES):
        ids = np.array([tokenizer.encode(sentence).ids])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        embeddings[row] = session.run(None, feeds)[0].mean(1)
        stats = session.last_run
        assert stats is not None
        plans, graphs = counted(stats.plans_made, "plan"), counted(stats.graph_launches, "graph")
        print(f"  {ids.size:2} tokens: {plans} made, {graphs} launched")

    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    print("\nCosine similarity:")
    for sentence, similarities in zip(SENTENCES, embeddings @ embeddings.T):
        print("  " + " ".join(f"{each:5.2f}" for each in similarities), sentence, sep="   ")

    print(f"\nPlaced: {placement_summary(session._loaded.report)}")
    print_copies(session._loaded.report)
    assert session.last_run is not None
    print_counts(session.last_run)
    print(f"\nFor each node's place and its reason: .venv/bin/gpu-ep explain hf:{REPOSITORY}/onnx/model.onnx")


if __name__ == "__main__":
    main()
