"""A small GPT, its data, and the result of training it on one CPU."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import assert_same

VOCABULARY, LENGTH, WIDTH, HEADS, BATCH, STEPS = 32, 8, 16, 4, 8, 7


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        normed = self.norm1(x)
        heads = [
            layer(normed).unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        ]
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.block = Block()
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, text):
        x = self.tokens(text[:, :-1]) + self.positions(torch.arange(LENGTH, device=text.device))
        return F.cross_entropy(self.head(self.block(x)).flatten(0, 1), text[:, 1:].flatten())


def new_model(seed=0):
    torch.manual_seed(seed)
    return GPT()


def new_optimizer(model, **options):
    # With Adam's usual epsilon, the rounding in a gradient near zero decides a whole step.
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4, **options)


def batch(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator)


def training_step(model, optimizer):
    def step(text):
        loss = model(text)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


@functools.cache
def _trained_on_cpu():
    model = new_model()
    step = training_step(model, new_optimizer(model))
    for index in range(STEPS):
        step(batch(index))
    return [parameter.detach() for parameter in model.parameters()]


def assert_trained(parameters):
    assert_same([parameter.detach() for parameter in parameters], _trained_on_cpu())
