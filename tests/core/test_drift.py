"""Shapes that keep changing, among work whose shapes do not."""

import torch

import torch_weft
from tests.helpers import assert_same


def decode(device, tokens, after_token=lambda: None):
    """Attention over a cache that grows, between heavy layers of a fixed shape."""
    torch.manual_seed(0)
    weights = (torch.randn(4, 12, 64, 64) / 8).to(device)
    caches = [torch.zeros(1, 64).to(device) for _ in weights]
    x, outputs = torch.randn(1, 64).to(device), []
    for _ in range(tokens):
        for layer, matrices in enumerate(weights):
            for matrix in matrices:
                x = x + (x @ matrix).tanh() * 0.1
            cache = caches[layer] = torch.cat([caches[layer], x])
            x = (x @ cache.T / 64).softmax(-1) @ cache
        outputs.append(x.cpu())
        after_token()
    return outputs


def test_a_growing_cache_runs_between_programs_and_a_new_length_compiles_nothing():
    seen = []
    outputs = decode("weft", 60, lambda: seen.append(torch_weft.metrics()))
    assert_same(outputs, decode("cpu", 60))
    assert seen[-1].compiles == seen[40].compiles > 0
    assert seen[-1].executions - seen[-2].executions >= 4
    assert seen[-1].interpreted_ops - seen[-2].interpreted_ops < 30


def test_ragged_batches_compile_nothing_for_a_new_length():
    def train(device):
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True).to(device)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
        for length in range(4, 34):
            layer(torch.randn(2, length, 16).to(device))[:, 0, 0].sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return list(layer.parameters())

    assert_same(train("weft"), train("cpu"))
    assert torch_weft.metrics().compiles <= 1  # the optimizer's update does repeat
