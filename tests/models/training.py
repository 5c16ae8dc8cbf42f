import copy

import torch

import torch_weft
from tests.helpers import assert_same

STEPS = 8


def assert_trains_as_on_the_cpu(model, loss_on, replays=True, rate=0.01, rtol=1e-3):
    """In a plain loop and under `compile`. `loss_on(device)` is a function of the model."""

    def losses(device, wrap=lambda step: step):
        trained, loss_of = copy.deepcopy(model).to(device), loss_on(device)
        optimizer = torch.optim.SGD(trained.parameters(), lr=rate)

        @wrap
        def step():
            loss = loss_of(trained)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return torch.stack([step().cpu() for _ in range(STEPS)])

    expected = losses("cpu")
    assert expected[-1] < expected[0]
    assert_same(losses("weft"), expected, rtol=rtol, atol=1e-5)
    if replays:
        assert_same(losses("weft", torch_weft.compile), expected, rtol=rtol, atol=1e-5)
        assert torch_weft.metrics().replays >= STEPS - 4, torch_weft.explain()
