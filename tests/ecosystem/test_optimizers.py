import inspect

import pytest
import torch
from torch import nn

import torch_weft
from tests.helpers import assert_matches_cpu

NAMES = sorted(
    name
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and issubclass(value, torch.optim.Optimizer) and name != "Optimizer"
)
OPTIONS = {
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "Adam": {"amsgrad": True},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "LBFGS": {"max_iter": 2},
}


def accepting(option):
    return [n for n in NAMES if option in inspect.signature(getattr(torch.optim, n)).parameters]


def check(name, **options):
    def program(device):
        torch.manual_seed(0)
        table = nn.Embedding(4, 3, sparse=name == "SparseAdam").to(device)
        rows, target = torch.tensor([0, 2, 2]).to(device), torch.randn(3, 3).to(device)
        optimizer = getattr(torch.optim, name)(
            table.parameters(), lr=0.05, **OPTIONS.get(name, {}), **options
        )

        def loss():
            optimizer.zero_grad()
            value = (table(rows) - target).square().sum()
            value.backward()
            return value

        for _ in range(2):
            optimizer.step(loss)
        return table.weight.detach()

    assert_matches_cpu(program)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("speed", ["compiled", "auto"])
def test_every_optimizer(speed, name):
    with torch_weft.configure(mode=speed, strict=True):
        check(name)


@pytest.mark.parametrize(
    ("option", "name"),
    [(option, name) for option in ("foreach", "fused") for name in accepting(option)],
)
def test_foreach_and_fused_forms(option, name):
    with torch_weft.configure(strict=True):
        check(name, **{option: True})


@pytest.mark.parametrize("foreach", [None, True])
def test_gradient_clipping(compiled, foreach):
    def program(device):
        parameters = [nn.Parameter(torch.zeros(n).to(device)) for n in (2, 3)]
        for parameter in parameters:
            parameter.grad = torch.arange(1.0, len(parameter) + 1).to(device)
        norm = nn.utils.clip_grad_norm_(parameters, 1.0, foreach=foreach)
        nn.utils.clip_grad_value_(parameters, 0.5, foreach=foreach)
        return norm, [parameter.grad for parameter in parameters]

    assert_matches_cpu(program)
