"""Greedy decoding with the key and value cache kept on the GPU: python -m examples.decoding MODEL TOKEN...

MODEL is a decoder in Hugging Face's layout, whose outputs `present.*` come back as the inputs `past_key_values.*`.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence

import numpy as np

import gpu_ep as ort

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def generate(session: ort.InferenceSession, prompt: Sequence[int]) -> Iterator[int]:
    """Yields one token after another. Only the token, its mask and the logits cross between host and GPU."""
    device = "cuda" if "CUDAExecutionProvider" in session.get_providers() else "cpu"
    inputs, binding = {port.name: port for port in session.get_inputs()}, session.io_binding()
    pasts = [name for name in inputs if name.startswith("past_key_values")]
    binding.bind_output("logits", "cpu")
    for name in pasts:
        _, heads, _, width = inputs[name].shape
        binding.bind_cpu_input(name, np.empty((1, int(heads or 0), 0, int(width or 0)), _TYPES[inputs[name].type]))
        binding.bind_output(name.replace("past_key_values", "present"), device)

    tokens, seen = list(prompt), 0
    while True:
        binding.bind_cpu_input("input_ids", np.array([tokens], np.int64))
        binding.bind_cpu_input("attention_mask", np.ones((1, seen + len(tokens)), np.int64))
        if "position_ids" in inputs:
            binding.bind_cpu_input("position_ids", seen + np.arange(len(tokens), dtype=np.int64)[None])
        session.run_with_iobinding(binding)
        logits, *cache = binding.get_outputs()
        for name, value in zip(pasts, cache):
            binding.bind_ortvalue_input(name, value)
        tokens, seen = [int(logits.numpy()[0, -1].argmax())], seen + len(tokens)
        yield tokens[0]


def main(arguments: Sequence[str]) -> None:
    if len(arguments) < 2:
        raise SystemExit(__doc__)
    with ort.InferenceSession(arguments[0]) as session:
        print(*itertools.islice(generate(session, [int(token) for token in arguments[1:]]), 20))
        print("The last step:", session.last_run)


if __name__ == "__main__":
    main(sys.argv[1:])
