"""`torch.compile` on weft tensors."""

import pytest
import torch
from torch import nn

import torch_weft
from tests.helpers import assert_same
from tests.replay.outcomes import assert_replays_like_cpu


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = (
            nn.Linear(3, 4, False),
            nn.BatchNorm1d(4),
            nn.Linear(4, 2),
        )

    def forward(self, x):
        hidden = self.norm(self.first(x)).tanh()
        if hidden.square().sum() > 0:  # a graph break
            hidden = hidden * 2
        return self.second(hidden)


@pytest.mark.parametrize("options", [{"backend": "weft"}, {}], ids=["weft", "plain"])
def test_training_and_inference_with_a_graph_break(options):
    def program(device, compile):
        torch.manual_seed(0)
        model = Branching().to(device)
        run, optimizer = compile(model), torch.optim.SGD(model.parameters(), lr=0.1)
        results = []
        for x in torch.randn(5, 8, 3):
            optimizer.zero_grad()
            run(x.to(device)).square().mean().backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            results += [run(x.to(device)) for x in torch.randn(5, 8, 3)]
        return results, model.state_dict()

    torch.compiler.reset()
    with torch_weft.configure(strict=True):
        result = program("weft", lambda model: torch.compile(model, **options))
    assert_same(result, program("cpu", lambda model: model))
    # On each side of the break: forward, backward and evaluation.
    assert torch_weft.metrics().replays >= torch_weft.metrics().compiles == 6


def test_changing_shapes():
    torch.compiler.reset()
    function = torch.compile(lambda x: (x * x.shape[0]).sum(0), backend="weft")
    for size in (2, 3, 4, 4, 4, 4, 5):
        x = torch.randn(size, 3)
        assert_same(function(x.to("weft")), (x * size).sum(0))


def test_a_module_that_dies_inside_a_step_does_not_prevent_replay():
    # Once Dynamo has run, it keeps a weak table of every module.
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))

    def program(device, compile):
        step = compile(lambda x: nn.Tanh()(x * 2))
        return [step(x.to(device)) for x in torch.arange(8.0)]

    assert_replays_like_cpu(program)
