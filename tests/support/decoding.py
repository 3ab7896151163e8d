"""Greedy decoding by plain runs."""

import numpy as np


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
        feeds = {port.name: feeds[port.name] for port in session.get_inputs() if port.name in feeds}
        logits, *cache = session.run(wanted, feeds | {port.name: x for port, x in zip(pasts, cache)})
        tokens, new = [*tokens, int(logits[0, -1].argmax())], 1
    return tokens[len(prompt) :]
