"""With the option `cpu_random`, a seeded program draws what it does on the CPU."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_weft
from tests.helpers import MODES, assert_matches_cpu


@pytest.fixture(autouse=True)
def cpu_random():
    with torch_weft.configure(cpu_random=True, strict=True):
        yield


def samples(device):
    torch.manual_seed(1)
    x = torch.linspace(0.1, 0.9, 40).view(5, 8).to(device)
    own = torch.Generator(device).manual_seed(2)
    return [
        torch.rand(3, device=device),
        torch.rand(3),  # on the CPU, the host and the device share one generator
        torch.randn(20, device=device, dtype=torch.float64),
        torch.randint(9, (4,), device=device),
        torch.randperm(7, device=device),
        torch.randn_like(x.t()),
        torch.randn(20, device=device, generator=own),
        own.get_state(),
        torch.rand(2, out=x.new_empty(2)),
        x.clone()[:, ::2].normal_(),
        x.clone().exponential_(),
        x[:1].expand(5, 8).bernoulli(),
        torch.normal(x, x),
        torch.poisson(9 * x),
        torch.multinomial(x, 1),
        torch.multinomial(x, 3, replacement=True),
        torch.distributions.Beta(x, x).sample(),
        nn.init.trunc_normal_(x.clone()),
        nn.Linear(3, 2, device=device).weight,
        F.dropout(x.t(), 0.3),
        F.dropout(x.clone(), 0.3, inplace=True),
        F.dropout1d(x),
        F.alpha_dropout(x, training=True),
        F.rrelu(-x, training=True),
        F.gumbel_softmax(x),
        torch.get_rng_state(),
    ]


@pytest.mark.parametrize("mode", ["auto", "compiled", "eager"])
def test_samplers(mode):
    with torch_weft.configure(**MODES[mode]):
        assert_matches_cpu(samples)


def packed(layer, x):
    return layer(nn.utils.rnn.pack_padded_sequence(x, [3, 2, 2, 1, 1]))[0].data


def first(layer, x):
    return layer(x)[0]


def long_attention(layer, x):
    """Long enough to be computed in tiles otherwise."""
    x = layer(x).view(1, 1, -1, 1).repeat(1, 1, 18, 1)
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.2)


LAYERS = {
    "lstm": (lambda: nn.LSTM(4, 6, 2, dropout=0.4, batch_first=True, bidirectional=True), first),
    "gru": (lambda: nn.GRU(4, 6, 2, dropout=0.4, batch_first=True), first),
    "packed": (lambda: nn.RNN(4, 6, 2, dropout=0.4), packed),
    "transformer": (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.3), nn.Module.__call__),
    "long attention": (lambda: nn.Linear(4, 4), long_attention),
}


@pytest.mark.parametrize("mode", ["auto", "compiled"])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_with_dropout(name, mode):
    def program(device):
        torch.manual_seed(0)
        make, call = LAYERS[name]
        layer, x = make().to(device), torch.randn(3, 5, 4, device=device, requires_grad=True)
        y = call(layer, x)
        return y, torch.autograd.grad(y.sin().mean(), x), torch.rand(1)

    with torch_weft.configure(**MODES[mode]):
        assert_matches_cpu(program)


WRAPPERS = {
    "compile": torch_weft.compile,
    "dynamo": lambda f: torch.compile(f, backend="weft"),
    "checkpoint": lambda f: lambda x: checkpoint(f, x, use_reentrant=False),
    "reentrant": lambda f: lambda x: checkpoint(f, x, use_reentrant=True),
    "both": lambda f: torch.compile(WRAPPERS["checkpoint"](f), backend="weft"),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_no_draw_is_replayed_or_recomputed_otherwise(name):
    def program(device):
        def block(x):
            return F.dropout(x * torch.rand(x.shape, device=x.device)).sin()

        torch.manual_seed(0)
        step = WRAPPERS[name](block) if device == "weft" else block
        x = torch.ones(9, device=device, requires_grad=True)
        for _ in range(5):
            step(x).sum().backward()
        return x.grad

    with warnings.catch_warnings(action="ignore", category=torch_weft.UncapturedWarning):
        assert_matches_cpu(program)


def test_the_devices_state_is_the_cpus():
    state, expected = torch.weft.get_rng_state(), torch.rand(3, device="weft")
    torch.weft.set_rng_state(state)
    assert torch.rand(3).equal(expected.cpu())


def test_the_option_can_be_switched_after_a_replay():
    step, x = torch_weft.compile(lambda x: x + torch.rand_like(x)), torch.zeros(3, device="weft")

    def drawn():
        torch.manual_seed(0)
        return [step(x).tolist() for _ in range(5)]

    with torch_weft.configure(cpu_random=False):
        own = drawn()
    with pytest.warns(torch_weft.UncapturedWarning, match="cpu_random"):
        on_host = drawn()
    torch.manual_seed(0)
    assert on_host == [torch.rand(3).tolist() for _ in range(5)] != own
    with torch_weft.configure(cpu_random=False):
        assert drawn() == own
