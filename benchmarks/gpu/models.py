"""Llama 3's decode step and ResNet's training step in plain torch, with random weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Step = Callable[[], Tensor]
Compiler = Mapping[str, Any]  # the arguments of `torch.compile`; with none, a step runs eagerly


@dataclass(frozen=True)
class LlamaSizes:
    """The defaults are Llama-3-8B's."""

    layers: int = 32
    heads: int = 32
    kv_heads: int = 8
    head: int = 128
    inner: int = 14336
    vocabulary: int = 128256
    context: int = 1024  # tokens in the cache, the new one included

    @property
    def hidden(self) -> int:
        return self.heads * self.head


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False, dtype=torch.bfloat16)


def _norm(size: int) -> nn.RMSNorm:
    return nn.RMSNorm(size, 1e-5, dtype=torch.bfloat16)


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    (first, second), cos, sin = x.float().chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1).to(x.dtype)


class DecoderLayer(nn.Module):
    """With fused projections, as servers have."""

    def __init__(self, sizes: LlamaSizes, batch: int) -> None:
        super().__init__()
        self.sizes, hidden = sizes, sizes.hidden
        self.attention_norm, self.mlp_norm = _norm(hidden), _norm(hidden)
        self.qkv = _linear(hidden, hidden + 2 * sizes.kv_heads * sizes.head)
        self.out = _linear(hidden, hidden)
        self.gate_up, self.down = _linear(hidden, 2 * sizes.inner), _linear(sizes.inner, hidden)
        cache = (batch, sizes.kv_heads, sizes.context, sizes.head)
        self.keys = nn.Buffer(torch.randn(cache, dtype=torch.bfloat16))
        self.values = nn.Buffer(torch.randn(cache, dtype=torch.bfloat16))

    def forward(self, x: Tensor, position: Tensor, angles: Tensor) -> Tensor:
        sizes, batch = self.sizes, x.shape[0]
        heads = self.qkv(self.attention_norm(x)).view(batch, -1, 1, sizes.head)
        q, k, v = heads.split((sizes.heads, sizes.kv_heads, sizes.kv_heads), 1)
        self.keys[:, :, position] = _rotated(k, angles)
        self.values[:, :, position] = v
        # The heads that share keys attend together, as the rows of one query.
        q = _rotated(q, angles).view(batch, sizes.kv_heads, -1, sizes.head)
        attended = functional.scaled_dot_product_attention(q, self.keys, self.values)
        x = x + self.out(attended.reshape(batch, -1))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return torch.add(x, self.down(functional.silu(gate) * up))


class Llama(nn.Module):
    """One new token for each sequence, at the end of a full cache."""

    def __init__(self, sizes: LlamaSizes, batch: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.hidden, dtype=torch.bfloat16)
        self.layers = nn.ModuleList(DecoderLayer(sizes, batch) for _ in range(sizes.layers))
        self.norm, self.head = _norm(sizes.hidden), _linear(sizes.hidden, sizes.vocabulary)
        self.position = nn.Buffer(torch.tensor([sizes.context - 1]))
        self.rates = nn.Buffer(500000.0 ** (torch.arange(0, sizes.head, 2) / -sizes.head))

    def forward(self, tokens: Tensor) -> Tensor:
        x, angles = self.embedding(tokens), self.position * self.rates
        for layer in self.layers:
            x = layer(x, self.position, angles)
        logits: Tensor = self.head(self.norm(x))
        return logits


def _normed_conv(inputs: int, outputs: int, taps: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, taps, stride, taps // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(_normed_conv(inputs, width, 1), nn.ReLU(inplace=True)),
            *(_normed_conv(width, width, 3, stride), nn.ReLU(inplace=True)),
            _normed_conv(width, 4 * width, 1),
        )
        same = stride == 1 and inputs == 4 * width
        self.shortcut = nn.Identity() if same else _normed_conv(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.body(x) + self.shortcut(x), inplace=True)


def resnet(depths: Sequence[int] = (3, 4, 6, 3), width: int = 64, classes: int = 1000) -> nn.Module:
    """The defaults are ResNet-50's, version 1.5."""
    layers = [_normed_conv(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
            channels = 4 * (width << stage)
    layers += nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def decode_step(model: nn.Module, tokens: Tensor, compiler: Compiler) -> Step:
    if compiler:  # the layers share one graph, which compiles in a 32nd of the time
        for layer in model.modules():
            if isinstance(layer, DecoderLayer):
                layer.compile(**compiler, fullgraph=True, dynamic=False)

    @torch.no_grad()
    def step() -> Tensor:
        logits: Tensor = model(tokens)
        return logits

    return step


def training_step(model: nn.Module, images: Tensor, compiler: Compiler) -> Step:
    """In fp16, under autocast. A rate of 0 does all the work, and keeps twins' weights alike."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
    labels = torch.arange(len(images), device=images.device)
    forward = torch.compile(model, **compiler, dynamic=False) if compiler else model

    def step() -> Tensor:
        optimizer.zero_grad()
        # A graph cannot hold autocast's cached casts.
        with torch.autocast(images.device.type, torch.float16, cache_enabled=False):
            logits: Tensor = forward(images)
            loss = functional.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        return logits.detach()

    return step
