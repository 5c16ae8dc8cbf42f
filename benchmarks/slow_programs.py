"""Programs that are slow for different reasons, each also as `explain()` advises mending it.

Each takes a number of steps and returns a result that mending must not change. The comment
"the cause" marks the lines that the advice may name.
"""

import random

import torch
import torch.nn.functional as F

import torch_weft


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape).to("weft")


def reads(steps: int, is_mended: bool = False) -> float:
    """A simulation that tests a value at every turn."""
    state, drift = _random(64).abs(), _random(64).abs()

    @torch_weft.compile
    def turns(state: torch.Tensor) -> torch.Tensor:
        for _ in range(50):
            state = state + drift
            state = torch.where(state.max() > 64, state / 2, state)
        return state

    for _ in range(steps):
        if is_mended:
            state = turns(state)
            continue
        for _ in range(50):
            state = state + drift
            if state.max() > 64:  # the cause
                state = state / 2
    return state.sum().item()


def shapes(steps: int, is_mended: bool = False) -> float:
    """Requests of many lengths, each through a narrow model a row at a time."""
    weights, lengths, total = list(_random(2, 16, 16) / 4), random.Random(0), 0.0

    def encode(x: torch.Tensor) -> torch.Tensor:
        for weight in weights:
            x = 0.9 * x + 0.1 * torch.tanh(x @ weight) * (1 - x.sigmoid()) + 0.01  # the cause
        return x

    fast = torch_weft.compile(encode)
    for _ in range(steps):
        x = torch.randn(lengths.randint(1, 64), 16)
        if is_mended:
            total += fast(x.to("weft")).cpu().std().item()
        else:
            total += torch.stack([encode(row) for row in x.to("weft")]).cpu().std().item()
    return total


def fallback(steps: int, is_mended: bool = False) -> float:
    """Quantization by an operator that has no rule."""
    x, total = _random(16, 64), torch.zeros((), device="weft")
    scale, zero = torch.full((1,), 0.125, device="weft"), torch.zeros(1, device="weft")
    quantize = torch._fake_quantize_learnable_per_tensor_affine
    for _ in range(steps):
        if is_mended:
            rounded = (x / scale).round().clamp(-128, 127) * scale
        else:
            rounded = quantize(x, scale, zero, -128, 127)  # the cause
        total += rounded.mean()
    return total.item()


def uncaptured(steps: int, is_mended: bool = False) -> float:
    """A compiled training step that reads its loss."""
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(32, 32), torch.nn.Tanh())]
    model, x, y = torch.nn.Sequential(*layers).to("weft"), _random(64, 32), _random(64, 32)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)

    @torch_weft.compile
    def step() -> torch.Tensor | float:
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach() if is_mended else loss.item()  # the cause

    return sum(float(step()) for _ in range(steps))  # the cause


def tiny(steps: int, is_mended: bool = False) -> float:
    """A recurrent cell that is written by hand."""
    inputs, weight, total = _random(50, 4, 16), _random(16, 16) / 8, 0.0

    def read_all(state: torch.Tensor) -> torch.Tensor:
        for x in inputs:
            state = 0.5 * state + torch.tanh(state @ weight + x) * torch.sigmoid(x)  # the cause
        return state

    run, state = torch_weft.compile(read_all) if is_mended else read_all, _random(4, 16)
    for _ in range(steps):
        state = run(state)
        total += state.abs().sum().item()
    return total


def copies(steps: int, is_mended: bool = False) -> float:
    """A table that goes to the device for each look-up."""
    table, total = torch.randn(4096, 256), 0.0
    moved = table.to("weft") if is_mended else None
    for step in range(steps):
        rows = table.to("weft") if moved is None else moved  # the cause
        total += rows[step % 4096].abs().sum().item()
    return total


def no_front(steps: int, is_mended: bool = False) -> float:
    """It is mended by running it in a process that has the native front."""
    return tiny(steps)
