"""Hooks, custom functions and operators, autograd's modes and `torch.func`."""

import pytest
import torch
from torch import nn

import torch_weft
from tests.helpers import assert_matches_cpu, run_python


def leaf(device):
    return torch.tensor([0.5, -1.0, 2.0]).to(device).requires_grad_()


def test_hooks(mode):
    def program(device):
        torch.manual_seed(0)
        model, x, seen = nn.Linear(3, 2).to(device), leaf(device), []
        model.register_forward_pre_hook(lambda _, args: args[0] * 2)
        model.register_forward_hook(lambda _, args, output: output.tanh())
        model.register_full_backward_hook(lambda _, inputs, outputs: seen.append(inputs[0]))
        model.weight.register_hook(lambda gradient: gradient * 3)
        model.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.sum().item()))
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.cpu, lambda t: t.to(device)):
            model(x).sum().backward()
        return [torch.as_tensor(value) for value in seen], x.grad, model.weight.grad

    assert_matches_cpu(program)


class Cube(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="weft", cast_inputs=torch.float32)
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    @torch.amp.custom_bwd(device_type="weft")
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def test_custom_function(mode):
    x = leaf("weft").detach().double().requires_grad_()
    assert torch.autograd.gradgradcheck(Cube.apply, x, fast_mode=False)
    with torch.autocast("weft"):
        assert Cube.apply(x.half()).dtype == torch.float32


@torch.library.custom_op("weft_tests::scale", mutates_args=())
def scale(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x * factor


scale.register_autograd(
    lambda ctx, gradient: (scale(gradient, ctx.factor), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "factor", inputs[1]),
)


@torch.library.custom_op("weft_tests::double_", mutates_args=["x"], device_types="cpu")
def double_on_cpu(x: torch.Tensor) -> None:
    x.numpy()[:] *= 2


def test_a_library_operator_runs_on_the_device(mode):
    x = leaf("weft")
    scale(x, 4.0).sum().backward()
    assert x.grad.tolist() == [4, 4, 4]


def test_a_library_operator_with_only_a_cpu_kernel_falls_back():
    x = torch.ones(3, device="weft")
    double_on_cpu(x[1:])
    assert x.tolist() == [1, 2, 2]
    assert torch_weft.metrics().fallbacks == {"weft_tests.double_.default": 1}


class Failing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise KeyError("in backward")


def with_failing_hook(x):
    y = x * 2
    y.register_hook(lambda gradient: {}["in backward"])
    return y


def with_failing_inner_pass(x):
    return torch.utils.checkpoint.checkpoint(Failing.apply, x, use_reentrant=True)


@pytest.mark.parametrize("fail", [Failing.apply, with_failing_hook, with_failing_inner_pass])
def test_an_exception_in_backward_reaches_the_caller(mode, fail):
    with pytest.raises(KeyError, match="in backward"):
        fail(leaf("weft")).sum().backward()
    x = leaf("weft")
    assert torch.autograd.grad(x.sum(), x)[0].tolist() == [1, 1, 1]


def test_modifying_a_saved_tensor_is_caught(mode):
    y = leaf("weft").exp()
    y[1:].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:(?s)Error detected in")
def test_anomaly_mode_names_the_operator(mode):
    with torch.autograd.detect_anomaly():
        leaf("weft").exp().sum().backward()
        with pytest.raises(RuntimeError, match="'SqrtBackward0' returned nan"):
            leaf("weft").sqrt().sum().backward()


def test_inference_mode(mode):
    def program(device):
        torch.manual_seed(0)
        model = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).to(device).eval()
        with torch.inference_mode():
            y = model(torch.randn(1, 3, 4).to(device))
            y[:, 0] += 1
        with pytest.raises(RuntimeError, match="outside InferenceMode"):
            y.add_(1)
        return y, y.is_inference(), (y * 2).is_inference()

    assert_matches_cpu(program)


def test_torch_func(mode):
    def program(device):
        torch.manual_seed(0)
        model, batch = nn.Linear(3, 2).to(device), torch.randn(4, 3).to(device)
        weights, x = {k: p.detach() for k, p in model.named_parameters()}, batch[0]

        def loss(weights, sample):
            return torch.func.functional_call(model, weights, sample).tanh().sum()

        def in_place(v):
            return v.clone().view(3, 1).mul_(2)

        return [
            torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, batch),
            torch.func.jvp(torch.sin, (x,), (x,)),
            torch.func.jacrev(torch.exp)(x),
            torch.func.hessian(loss, 1)(weights, x),
            torch.func.functionalize(in_place)(x),
        ]

    assert_matches_cpu(program)


def test_vmap_randomness():
    def draw(randomness):
        noisy = torch.func.vmap(lambda x: x + torch.rand(2, device="weft"), randomness=randomness)
        return noisy(torch.zeros(2, 2, device="weft")).tolist()

    same, different = draw("same"), draw("different")
    assert same[0] == same[1] and different[0] != different[1]


def test_import_after_a_backward_pass_and_use_after_fork():
    source = """
        import os, safetensors.torch, torch
        torch.ones(1, requires_grad=True).backward()
        import torch_weft
        assert safetensors.torch.safe_open.__wrapped__ is safetensors.safe_open
        x = torch.ones(1, device="weft", requires_grad=True)
        (x * 2).backward()
        print(x.grad.item(), flush=True)
        getattr(torch.accelerator, "empty_host_cache", print)()
        if os.fork() == 0:
            torch.manual_seed(1)
            try:
                x.detach() + 1
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    printed = run_python(source).stdout
    assert printed.startswith("2.0") and "cannot be used in a forked child" in printed
