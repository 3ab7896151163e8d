"""Greedy decoding with the key and value cache kept on the GPU: python examples/decoding.py [MODEL TOKEN...]

MODEL is a decoder in Hugging Face's layout, whose outputs `present.*` come back as the inputs `past_key_values.*`.
Without one, a tiny decoder with random weights stands in.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence

import numpy as np
from onnx import numpy_helper, parser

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


# One layer of one head, with no causal mask.
_TINY = """<ir_version: 10, opset_import: ["" : 18]>
tiny (
    int64[1, new] input_ids, int64[1, all] attention_mask, int64[1, new] position_ids,
    float[1, 1, past, 16] "past_key_values.0.key", float[1, 1, past, 16] "past_key_values.0.value"
) => (float[1, new, 50] logits, float[1, 1, all, 16] "present.0.key", float[1, 1, all, 16] "present.0.value")
<int64[1] head = {1}> {
    word = Gather(words, input_ids)
    place = Gather(places, position_ids)
    sum = Add(word, place)
    x = Unsqueeze(sum, head)
    key = MatMul(x, to_key)
    value = MatMul(x, to_value)
    "present.0.key" = Concat<axis = 2>("past_key_values.0.key", key)
    "present.0.value" = Concat<axis = 2>("past_key_values.0.value", value)
    keys = Transpose<perm = [0, 1, 3, 2]>("present.0.key")
    scores = MatMul(x, keys)
    mask = Cast<to = 1>(attention_mask)
    bias = Log(mask)
    masked = Add(scores, bias)
    shares = Softmax(masked)
    mixed = MatMul(shares, "present.0.value")
    y = Squeeze(mixed, head)
    logits = MatMul(y, to_logits)
}"""


def tiny_decoder() -> bytes:
    model, random = parser.parse_model(_TINY), np.random.default_rng(0)
    shapes = {"words": (50, 16), "places": (64, 16), "to_key": (16, 16), "to_value": (16, 16), "to_logits": (16, 50)}
    for name, shape in shapes.items():
        model.graph.initializer.append(numpy_helper.from_array(random.standard_normal(shape, np.float32), name))
    return bytes(model.SerializeToString())


def main(arguments: Sequence[str]) -> None:
    prompt = [int(token) for token in arguments[1:]] or [3, 1, 4]
    with ort.InferenceSession(arguments[0] if arguments else tiny_decoder()) as session:
        print(*itertools.islice(generate(session, prompt), 20))
        print("The last step:", session.last_run)


if __name__ == "__main__":
    main(sys.argv[1:])
