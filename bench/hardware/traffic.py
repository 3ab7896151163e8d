"""Real traffic: patched graphs against direct launches, and the time of batches whose shapes seldom repeat."""

import itertools
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cpu_ep.dtypes import Array
from examples.decoding import generate
from tests.support.backends import open_session
from tests.support.builder import Graph
from tests.support.load import cached_decoder
from tests.support.networks import encoder, sentences

from ..corpus import relative_error
from ..networks import NETWORKS, SMALL_NETWORKS, tokens
from .results import Cell, one_row

Traffic = Callable[[Any], Iterator[list[Any]]]  # runs a session, and yields each run's results


def _launching_directly(model: Any) -> Any:
    session = open_session(model, "cuda")
    session._loaded.device.capture = lambda enqueue: None
    return session


def _sentences(session: Any) -> Iterator[list[Any]]:
    for batch, length in np.random.default_rng(0).integers(1, (4, 40), (40, 2)).tolist():
        yield session.run(None, sentences(batch, length))


def _rows(session: Any) -> Iterator[list[Any]]:
    """Odd and even widths take different kernels, so a patch also changes a node's function."""
    for width in (40, *range(5, 30)):
        yield session.run(None, {"x": np.random.default_rng(width).standard_normal((3, width), np.float32)})


def _tokens(session: Any) -> Iterator[list[Any]]:
    return ([token] for token in itertools.islice(generate(session, [3, 1, 4]), 40))


def check_patches(small: bool) -> Iterator[Cell]:
    g = Graph()
    softmax = g.model(g.Softmax(g.Abs(g.input("x", ["rows", "width"]))))
    cases: dict[str, tuple[bytes, Traffic]] = {
        "new lengths": (encoder(), _sentences),
        "other kernels": (softmax, _rows),
        "new addresses": (cached_decoder(), _tokens),
    }
    for name, (model, traffic) in cases.items():
        yield from one_row(row := f"patched graphs, {name}", _compare_with_direct(row, model, traffic))


def _compare_with_direct(row: str, model: bytes, traffic: Traffic) -> Iterator[Cell]:
    session, equal, replayed = open_session(model, "cuda"), [], 0
    for got, want in zip(traffic(session), traffic(_launching_directly(model))):
        equal.append(all(map(np.array_equal, got, want)))
        replayed += session.last_run.graph_launches
    text = f"{sum(equal)} of {len(equal)} runs equal direct launches; {replayed} were a graph"
    yield Cell(row, "result", text, failed=not all(equal) or 2 * replayed < len(equal))


def _mean_ms(run: Callable[[dict[str, Array]], object], traffic: Sequence[dict[str, Array]]) -> str:
    started = time.perf_counter()
    for feeds in traffic:
        run(feeds)
    return f"{1e3 * (time.perf_counter() - started) / len(traffic):.3f}"


def time_mixed(name: str, small: bool) -> Iterator[Cell]:
    """Means from the session's second run on, so planning and capturing are counted. PyTorch has no graphs for this."""
    network, count, most = (NETWORKS | SMALL_NETWORKS)[name], *((12, (3, 9)) if small else (1000, (9, 129)))
    traffic = [tokens(length)(batch) for batch, length in np.random.default_rng(0).integers(1, most, (count, 2))]
    module, row = network.build(), f"{name}, float32, mixed batches"
    with tempfile.TemporaryDirectory() as folder:
        path = network.export(module, Path(folder), any_length=True)
        session, direct = open_session(path, "cuda"), _launching_directly(path)
    want = module(*map(torch.from_numpy, traffic[0].values())).numpy()
    error = max(relative_error(each.run(None, traffic[0])[0], want) for each in (session, direct))
    yield Cell(row, "gpu-ep", _mean_ms(lambda feeds: session.run(None, feeds), traffic))
    text = f"error {error:.0e}; {_mean_ms(lambda feeds: direct.run(None, feeds), traffic)} ms without graphs"
    yield Cell(row, "result", text, failed=not error <= 1e-4)

    torch.backends.cuda.matmul.allow_tf32 = False
    module.to(place := "cuda" if torch.cuda.is_available() else "cpu")

    def eager(feeds: dict[str, Array]) -> object:
        return module(*(torch.from_numpy(x).to(place) for x in feeds.values())).cpu().numpy()

    eager(traffic[0])
    yield Cell(row, "torch eager", _mean_ms(eager, traffic))
