"""A small decoder with a cache, and greedy decoding by plain runs."""

import numpy as np

from tests.cases.case import normal
from tests.support.builder import Graph


def cached_decoder(words=50, heads=2, width=8):
    """For a batch of one. It has no causal mask, which decoding does not miss."""
    g, hidden = Graph(), heads * width
    ids, mask = g.input("input_ids", [1, "new"], "int64"), g.input("attention_mask", [1, "all"], "int64")
    x = g.Gather(normal(words, hidden), ids)
    x = g.Add(x, g.Gather(normal(64, hidden, seed=1), g.input("position_ids", [1, "new"], "int64")))
    q, *cache = (
        g.Transpose(g.Reshape(g.MatMul(x, normal(hidden, hidden, seed=n)), [1, -1, heads, width]), perm=[0, 2, 1, 3])
        for n in (2, 3, 4)
    )
    for n, name in enumerate(("key", "value")):
        g.Concat(g.input(f"past_key_values.0.{name}", [1, heads, "past", width]), cache[n], axis=2)
        g.nodes[-1].output[0] = cache[n] = f"present.0.{name}"
    scores = g.Add(g.MatMul(q, g.Transpose(cache[0], perm=[0, 1, 3, 2])), g.Log(g.Cast(mask, to=1)))
    mixed = g.Reshape(g.Transpose(g.MatMul(g.Softmax(scores), cache[1]), perm=[0, 2, 1, 3]), [1, -1, hidden])
    g.MatMul(g.Add(x, mixed), normal(hidden, words, seed=5))
    g.nodes[-1].output[0] = "logits"
    return g.model("logits", *cache)


def plain_tokens(session, prompt, count):
    """The cache passes through the host, so any runtime's session will do."""
    pasts = [port for port in session.get_inputs() if port.name.startswith("past")]
    wanted = ["logits", *(port.name.replace("past_key_values", "present") for port in pasts)]
    cache = [np.empty((1, port.shape[1], 0, port.shape[3]), np.float32) for port in pasts]
    tokens, new = list(prompt), len(prompt)
    for _ in range(count):
        feeds = {
            "input_ids": np.array([tokens[-new:]]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(len(tokens))[None, -new:],
        }
        logits, *cache = session.run(wanted, feeds | {port.name: x for port, x in zip(pasts, cache)})
        tokens, new = [*tokens, int(logits[0, -1].argmax())], 1
    return tokens[len(prompt) :]
