"""A detector and a diffusion UNet in PyTorch, for networks.py. Batch norms and RepVGG's branches are already folded."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

_POINTS, _CLASSES = 4, 80


class Attention(nn.Module):
    def __init__(self, width: int, head: int, source: int) -> None:
        super().__init__()
        self.heads, self.head = width // head, head
        self.query, self.key, self.value = (nn.Linear(inputs, width) for inputs in (width, source, source))
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, source: Tensor) -> Tensor:
        projected = self.query(x), self.key(source), self.value(source)
        q, k, v = (y.view(y.shape[0], y.shape[1], self.heads, self.head).transpose(1, 2) for y in projected)
        return self.out(
            functional.scaled_dot_product_attention(q, k, v, scale=self.head**-0.5).transpose(1, 2).flatten(2)
        )


def _activated(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2), nn.SiLU(True))


def _doubled(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=2.0)


class CrossStage(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.deep = nn.Sequential(_activated(2 * width, width), *(_activated(width, width, 3) for _ in range(depth)))
        self.shallow = _activated(2 * width, width)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        x = torch.cat((first, second), 1)
        return self.deep(x) + self.shallow(x)


class DeformableLayer(nn.Module):
    def __init__(self, width: int, heads: int, sides: Sequence[int]) -> None:
        super().__init__()
        self.heads, self.head, self.sides = heads, width // heads, sides
        samples = heads * len(sides) * _POINTS
        self.attention = Attention(width, self.head, width)
        self.offsets, self.weights = nn.Linear(width, 2 * samples), nn.Linear(width, samples)
        self.value, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.ReLU(True), nn.Linear(4 * width, width))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))

    def sample(self, x: Tensor, boxes: Tensor, memory: Tensor) -> Tensor:
        batch, queries, width = x.shape
        offsets = self.offsets(x).view(batch, queries, self.heads, len(self.sides), _POINTS, 2)
        weights = self.weights(x).view(batch, queries, self.heads, len(self.sides) * _POINTS).softmax(-1)
        boxes = boxes[:, :, None, None, None]
        grids = 2 * (boxes[..., :2] + offsets * boxes[..., 2:] / (2 * _POINTS)) - 1
        values = self.value(memory).split([side * side for side in self.sides], 1)
        samples = [
            functional.grid_sample(
                value.transpose(1, 2).reshape(batch * self.heads, self.head, side, side),
                grids[:, :, :, level].transpose(1, 2).flatten(0, 1),
                align_corners=False,
            )
            for level, (value, side) in enumerate(zip(values, self.sides))
        ]
        weights = weights.transpose(1, 2).reshape(batch * self.heads, 1, queries, -1)
        mixed = (torch.stack(samples, -2).flatten(-2) * weights).sum(-1)
        return self.out(mixed.view(batch, width, queries).transpose(1, 2))

    def forward(self, x: Tensor, boxes: Tensor, memory: Tensor) -> Tensor:
        x = self.norms[0](x + self.attention(x, x))
        x = self.norms[1](x + self.sample(x, boxes, memory))
        return self.norms[2](x + self.feed(x))


class Detector(nn.Module):
    """After RT-DETR. Its queries are learnt: a TopK would pick others after any rounding, and spoil the comparison.

    `stages` are a backbone's parts that end at strides 8, 16 and 32, with these `channels`.
    """

    def __init__(
        self, stages: Sequence[nn.Module], channels: Sequence[int], side: int, width: int, layers: int, queries: int
    ) -> None:
        super().__init__()
        self.stages, self.inputs = nn.ModuleList(stages), nn.ModuleList(nn.Conv2d(each, width, 1) for each in channels)
        self.blocks = nn.ModuleList(CrossStage(width, max(layers // 2, 1)) for _ in range(4))
        self.downs = nn.ModuleList(_activated(width, width, 3, 2) for _ in range(2))
        self.queries, self.anchors = (nn.Parameter(torch.randn(1, queries, each)) for each in (width, 4))
        sides, heads = [side // 8, side // 16, side // 32], max(width // 32, 2)
        self.layers = nn.ModuleList(DeformableLayer(width, heads, sides) for _ in range(layers))
        self.moves, self.scores = nn.ModuleList(nn.Linear(width, 4) for _ in self.layers), nn.Linear(width, _CLASSES)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        levels = []
        for stage, project in zip(self.stages, self.inputs):
            levels.append(project(x := stage(x)))
        for level in (1, 0):
            levels[level] = self.blocks[level](_doubled(levels[level + 1]), levels[level])
        for level in (1, 2):
            levels[level] = self.blocks[1 + level](self.downs[level - 1](levels[level - 1]), levels[level])
        memory = self.norm(torch.cat([level.flatten(2).transpose(1, 2) for level in levels], 1))
        x, boxes = (each.expand(memory.shape[0], -1, -1) for each in (self.queries, self.anchors))
        for layer, move in zip(self.layers, self.moves):
            x = layer(x, boxes.sigmoid(), memory)
            boxes = boxes + move(x)
        return torch.cat((boxes.sigmoid(), self.scores(x)), -1)


def _normed(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.GroupNorm(min(32, inputs // 4), inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)
    )


class SpatialTransformer(nn.Module):
    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.norm, self.norms = (
            nn.GroupNorm(min(32, width // 4), width),
            nn.ModuleList(nn.LayerNorm(width) for _ in range(3)),
        )
        self.own, self.cross = (Attention(width, min(width, 64), source) for source in (width, context))
        self.into, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def forward(self, image: Tensor, context: Tensor) -> Tensor:
        x = self.into(self.norm(image).flatten(2).transpose(1, 2))
        x = x + self.own(normed := self.norms[0](x), normed)
        x = x + self.cross(self.norms[1](x), context)
        value, gate = self.up(self.norms[2](x)).split(self.down.in_features, -1)
        x = x + self.down(value * functional.gelu(gate))
        return image + self.out(x).transpose(1, 2).reshape(image.shape)


class UNetBlock(nn.Module):
    """It attends if it has a `context`."""

    def __init__(self, inputs: int, width: int, time: int, context: int) -> None:
        super().__init__()
        self.first, self.second, self.time = _normed(inputs, width), _normed(width, width), nn.Linear(time, width)
        self.shortcut = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1)
        self.transformer = SpatialTransformer(width, context) if context else None

    def forward(self, x: Tensor, time: Tensor, context: Tensor) -> Tensor:
        x = self.shortcut(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])
        return self.transformer(x, context) if self.transformer else x


class UNet(nn.Module):
    """One denoising step, after Stable Diffusion. As in SDXL, the finest level has no attention."""

    def __init__(self, widths: Sequence[int], depth: int, context: int) -> None:
        super().__init__()
        first, time = widths[0], 4 * widths[0]
        self.register_buffer("frequencies", torch.exp(-math.log(1e4) * torch.arange(first // 2) / (first // 2)))
        self.time = nn.Sequential(nn.Linear(first, time), nn.SiLU(), nn.Linear(time, time), nn.SiLU())
        self.into, self.out = nn.Conv2d(4, first, 3, padding=1), _normed(first, 4)

        def level(inputs: Sequence[int], width: int) -> nn.ModuleList:
            return nn.ModuleList(UNetBlock(each, width, time, context * (width != first)) for each in inputs)

        self.down = nn.ModuleList(level([a, *[b] * (depth - 1)], b) for a, b in pairwise([first, *widths]))
        self.up = nn.ModuleList(
            level([a + b, *[2 * b] * (depth - 1)], b) for a, b in pairwise([widths[-1], *widths[::-1]])
        )
        self.shrink = nn.ModuleList(nn.Conv2d(width, width, 3, 2, 1) for width in widths[:-1])
        self.enlarge = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for width in widths[:0:-1])

    def forward(self, latents: Tensor, step: Tensor, context: Tensor) -> Tensor:
        angles = step[:, None] * self.frequencies
        time = self.time(torch.cat((angles.cos(), angles.sin()), 1).to(latents.dtype))
        x, context, skips = self.into(latents), context.to(latents.dtype), []
        for number, blocks in enumerate(self.down):
            x = self.shrink[number - 1](x) if number else x
            for block in blocks:
                skips.append(x := block(x, time, context))
        for number, blocks in enumerate(self.up):
            x = self.enlarge[number - 1](_doubled(x)) if number else x
            for block in blocks:
                x = block(torch.cat((x, skips.pop()), 1), time, context)
        return self.out(x)
