"""Well-known architectures in PyTorch, with random weights. They need no download, and no package but torch."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cpu_ep.dtypes import Array

from .vision_networks import Detector, UNet

VOCABULARY = 30522


class EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        batch, length, width = x.shape
        q, k, v = (
            project(x).view(batch, length, self.heads, self.up.in_features // self.heads).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, mask, scale=(self.up.in_features / self.heads) ** -0.5)
        x = self.first_norm(x + self.out(mixed.transpose(1, 2).reshape(batch, length, width)))
        return self.second_norm(x + self.down(functional.gelu(self.up(x))))


class Encoder(nn.Module):
    """BERT."""

    def __init__(self, layers: int, width: int, heads: int) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(512, width)
        self.norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(EncoderLayer(width, heads) for _ in range(layers))

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        x = self.norm(self.words(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device)))
        bias = (1 - mask[:, None, None, :].to(x.dtype)) * torch.finfo(x.dtype).min
        for layer in self.layers:
            x = layer(x, bias)
        return x.float()


class DecoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.head = heads, width // heads
        self.packed, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor, past_keys: Tensor, past_values: Tensor) -> Tensor:
        parts = self.packed(self.first_norm(x)).split(self.heads * self.head, -1)
        q, k, v = (each.view(-1, 1, self.heads, self.head).transpose(1, 2) for each in parts)
        k, v = torch.cat((past_keys, k), 2), torch.cat((past_values, v), 2)
        mixed = functional.scaled_dot_product_attention(q, k, v, scale=self.head**-0.5)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.second_norm(x)), approximate="tanh"))


class DecodingStep(nn.Module):
    """One token of GPT-2. Its past is a constant, so that it stays on the device for both runtimes."""

    def __init__(self, layers: int, width: int, heads: int, past: int) -> None:
        super().__init__()
        self.words, self.position = nn.Embedding(50257, width), nn.Parameter(torch.randn(width))
        self.past = nn.ParameterList(torch.randn(1, heads, past, width // heads) for _ in range(2 * layers))
        self.layers = nn.ModuleList(DecoderLayer(width, heads) for _ in range(layers))
        self.norm, self.logits = nn.LayerNorm(width), nn.Linear(width, 50257, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.words(ids) + self.position
        for index, layer in enumerate(self.layers):
            x = layer(x, self.past[2 * index], self.past[2 * index + 1])
        return self.logits(self.norm(x)).float()


class Bottleneck(nn.Module):
    """Batch norm is folded into each convolution's bias, as it is in an exported model."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        convs = nn.Conv2d(inputs, width, 1), nn.Conv2d(width, width, 3, stride, 1), nn.Conv2d(width, 4 * width, 1)
        self.branch = nn.Sequential(convs[0], nn.ReLU(True), convs[1], nn.ReLU(True), convs[2])
        self.shortcut = nn.Identity() if (inputs, stride) == (4 * width, 1) else nn.Conv2d(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.branch(x) + self.shortcut(x))


def residual_network(depths: tuple[int, ...], width: int) -> nn.Sequential:
    layers, channels = [nn.Conv2d(3, width, 7, 2, 3), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
            channels = 4 * width << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def detector(depths: tuple[int, ...], backbone: int, side: int, width: int, layers: int, queries: int) -> nn.Module:
    network, ends = residual_network(depths, backbone), list(accumulate(depths, initial=3))  # the stem has 3 layers
    stages = [network[start:end] for start, end in pairwise([0, *ends[2:]])]
    return Detector(stages, [8 * backbone << stage for stage in range(3)], side, width, layers, queries)


@dataclass(frozen=True)
class Network:
    make: Callable[[], nn.Module]
    feeds: Callable[[int], dict[str, Array]]  # for a batch size
    batches: tuple[int, ...]
    precisions: tuple[str, ...] = ("float32",)  # int8 is the model quantised by gpu-ep; PyTorch has no such path

    def build(self) -> nn.Module:
        """Seeded, so that every process gets the same weights."""
        torch.manual_seed(0)
        return self.make().eval().requires_grad_(False)

    def export(self, module: nn.Module, folder: Path, any_length: bool = False) -> Path:
        feeds, path = self.feeds(min(max(self.batches), 2)), folder / "model.onnx"
        axes = {0: "batch", 1: "length"} if any_length else {0: "batch"}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the TorchScript exporter is deprecated, but takes only seconds
            torch.onnx.export(
                module,
                tuple(map(torch.from_numpy, feeds.values())),
                str(path),
                input_names=list(feeds),
                dynamic_axes={name: axes for name in feeds if len(self.batches) > 1},
                opset_version=17,
                dynamo=False,
            )
        return path


def tokens(length: int) -> Callable[[int], dict[str, Array]]:
    def feeds(batch: int) -> dict[str, Array]:
        ids = np.random.default_rng(0).integers(VOCABULARY, size=(batch, length))
        return {"ids": ids, "mask": (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int64)}

    return feeds


def _images(side: int) -> Callable[[int], dict[str, Array]]:
    return lambda batch: {"images": np.random.default_rng(0).standard_normal((batch, 3, side, side), np.float32)}


def _latents(side: int, *context: int) -> Callable[[int], dict[str, Array]]:
    def feeds(batch: int) -> dict[str, Array]:
        normal = np.random.default_rng(0).standard_normal
        latents, text = normal((batch, 4, side, side), np.float32), normal((batch, *context), np.float32)
        return {"latents": latents, "step": np.full(batch, 20, np.float32), "context": text}

    return feeds


def _one_token(batch: int) -> dict[str, Array]:
    return {"ids": tokens(1)(batch)["ids"]}


_BOTH = ("float16", "float32")
_FLOATS = ("float16", "tf32", "float32")
_BATCHES = (1, 32, 8)  # those with a target first, in case time runs out
NETWORKS = {
    "bert-base": Network(lambda: Encoder(12, 768, 12), tokens(128), _BATCHES, _FLOATS),
    "gpt2-step": Network(lambda: DecodingStep(12, 768, 12, past=128), _one_token, (1,), _FLOATS),
    "minilm": Network(lambda: Encoder(6, 384, 12), tokens(128), (1, 32)),
    "resnet50": Network(lambda: residual_network((3, 4, 6, 3), 64), _images(224), _BATCHES, ("int8", *_FLOATS)),
    "detector": Network(lambda: detector((3, 4, 6, 3), 64, 640, 256, 6, 300), _images(640), (1, 4), _BOTH),
    "unet": Network(lambda: UNet((192, 384, 576), 2, 768), _latents(64, 77, 768), (1, 4), _BOTH),
}
SMALL_NETWORKS = {
    "small-encoder": Network(lambda: Encoder(2, 64, 2), tokens(8), (1, 2), _BOTH),
    "small-decoder": Network(lambda: DecodingStep(2, 32, 2, past=5), _one_token, (1,), _BOTH),
    "small-resnet": Network(lambda: residual_network((2, 1), 4), _images(32), (1, 2), ("int8", *_FLOATS)),
    "small-detector": Network(lambda: detector((1, 1, 1, 1), 2, 32, 16, 1, 3), _images(32), (2,), ("float16",)),
    "small-unet": Network(lambda: UNet((8, 16), 1, 8), _latents(4, 3, 8), (2,), ("float16",)),
}
