import io

import pytest
import torch
from torch import nn

from tests.helpers import assert_matches_cpu

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


class Splitter(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)

    def halves(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        left, right = x.split(3, 1)
        return left, right

    def forward(self, x):
        pair = self.halves(self.linear(x))
        one, five = torch.split(x, [1, 5], dim=1)
        ones = torch.ones(pair[0].size(), device=x.device)
        return (pair[0] * pair[-1] + ones * one).tanh().view(torch.Size([3, 2])), five[:, 1::2]


def reloaded(module, **options):
    file = io.BytesIO()
    torch.jit.save(module, file)
    file.seek(0)
    return torch.jit.load(file, **options)


FORMS = {
    "scripted": lambda model, x: torch.jit.script(model.to(x.device)),
    "moved": lambda model, x: torch.jit.script(model).to(x.device),
    "traced": lambda model, x: torch.jit.trace(model.to(x.device), x),
    "saved": lambda model, x: reloaded(torch.jit.script(model.to(x.device))),
    "mapped": lambda model, x: reloaded(torch.jit.script(model), map_location=x.device),
}


@pytest.mark.parametrize("form", FORMS)
def test_modules(mode, form):
    def program(device):
        torch.manual_seed(0)
        x = torch.randn(2, 6).to(device)
        module = FORMS[form](Splitter(), x)
        for _ in range(3):  # the executor profiles a graph, and then optimises it
            first, second = module(x)
            first.sum().backward()
        assert first.device.type == device
        return first.detach(), second, module.linear.weight.grad

    assert_matches_cpu(program)


def test_control_flow_on_values(mode):
    @torch.jit.script
    def halve(x: torch.Tensor) -> list[float]:
        while bool(x.sum() > 1):
            x = x / 2
        values: list[float] = x.tolist()
        return values

    assert halve(torch.tensor([1.0, 3.0], device="weft")) == [0.25, 0.75]


def test_tensorboard_graph(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    def logged(device):
        with SummaryWriter(tmp_path / device) as writer:
            writer.add_graph(Splitter().to(device), torch.ones(2, 6).to(device))
            writer.add_scalar("loss", torch.tensor(1.5).to(device))
        events = EventAccumulator(str(tmp_path / device)).Reload()
        return sorted(node.op for node in events.Graph().node), events.Scalars("loss")[0].value

    operators, loss = logged("weft")
    assert "aten::linear" in operators and (operators, loss) == logged("cpu")
