"""Five small workloads: plain PyTorch, the same for every engine."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

BATCHES = 8


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, length: int, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions))).flatten(0, 1)


def _convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = _convolution(inputs, outputs, stride=stride)
        self.second = _convolution(outputs, outputs)
        self.skip = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.skip(x))


class LoopLSTM(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gates, self.head = nn.Linear(2 * width, 4 * width), nn.Linear(width, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = cell = torch.zeros_like(x[:, 0])
        for step in range(x.shape[1]):
            i, f, g, o = self.gates(torch.cat([x[:, step], hidden], dim=1)).chunk(4, dim=1)
            cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
            hidden = o.sigmoid() * cell.tanh()
        return self.head(hidden)


@dataclass
class Training:
    model: nn.Module
    inputs: torch.Tensor
    labels: torch.Tensor
    batch: int
    mixed_precision: bool = False
    rate: float = 3e-4


def mlp(large: bool) -> Training:
    layers = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)]
    count = 128 * BATCHES
    return Training(
        nn.Sequential(*layers), torch.randn(count, 784), torch.randint(10, (count,)), 128
    )


def gpt(large: bool, layers: int | None = None) -> Training:
    depth, width, heads, batch, length, vocabulary = (
        (12, 768, 12, 16, 1024, 50304) if large else (4, 256, 4, 8, 128, 2048)
    )
    tokens, labels = torch.randint(vocabulary, (2, batch * BATCHES, length))
    model = GPT(layers or depth, width, heads, length, vocabulary)
    return Training(model, tokens, labels, batch, mixed_precision=large)


def cnn(large: bool) -> Training:
    narrow, batch = (64, 512) if large else (32, 32)
    wide = 2 * narrow
    model = nn.Sequential(
        _convolution(3, narrow),
        nn.ReLU(),
        *(Residual(a, b) for a, b in [(narrow,) * 2, (narrow,) * 2, (narrow, wide), (wide,) * 2]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(wide, 10),
    )
    count = batch * BATCHES
    images, labels = torch.randn(count, 3, 32, 32), torch.randint(10, (count,))
    return Training(model, images, labels, batch, mixed_precision=large)


def rnn(large: bool) -> Training:
    count = 32 * BATCHES
    return Training(LoopLSTM(128), torch.randn(count, 32, 128), torch.randint(10, (count,)), 32)


def reaction_diffusion(u: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """One step of the Gray-Scott model on a torus."""

    def laplacian(z: torch.Tensor) -> torch.Tensor:
        return z.roll(1, 0) + z.roll(-1, 0) + z.roll(1, 1) + z.roll(-1, 1) - 4 * z

    reaction = u * v * v
    return (
        u + 0.16 * laplacian(u) - reaction + 0.035 * (1 - u),
        v + 0.08 * laplacian(v) + reaction - 0.095 * v,
    )


TRAININGS: dict[str, Callable[[bool], Training]] = {"mlp": mlp, "gpt": gpt, "cnn": cnn, "rnn": rnn}
NAMES = (*TRAININGS, "sim")
