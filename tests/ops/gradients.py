"""Compares functions and their gradients with the CPU's, many cases to a program."""

import torch
from torch.utils import _pytree as pytree

import torch_weft


def with_gradients(function, inputs, device, order=1):
    """The results of `function`, then its gradients up to `order` under fixed random weights."""
    leaves = [x.detach().to(device).requires_grad_(_is_inexact(x)) for x in inputs]
    found = latest = pytree.tree_leaves(function(*leaves))
    generator = torch.Generator().manual_seed(0)
    for remaining in reversed(range(order)):
        outputs = [y for y in latest if y.requires_grad]
        if not outputs:
            break
        weights = [
            torch.randn(y.shape, generator=generator).to(y.dtype).to(device) for y in outputs
        ]
        sources = [x for x in leaves if x.requires_grad]
        latest = torch.autograd.grad(
            outputs, sources, weights, create_graph=remaining > 0, materialize_grads=True
        )
        found = [*found, *latest]
    return [y.detach() for y in found]


def _is_inexact(x):
    return x.is_floating_point() or x.is_complex()


def assert_cases_match_cpu(cases, order=1, strides=False, **tolerances):
    """Each case is (function, *inputs)."""
    actual = [with_gradients(function, inputs, "weft", order) for function, *inputs in cases]
    on_host = torch_weft.to_host(actual)
    for number, (function, *inputs) in enumerate(cases):
        expected = with_gradients(function, inputs, "cpu", order)
        torch.testing.assert_close(
            on_host[number],
            expected,
            equal_nan=True,
            msg=lambda message, label=f"case {number}": f"{label}: {message}",
            **tolerances,
        )
        if strides:
            got, wanted = ([_strides(y) for y in side] for side in (actual[number], expected))
            assert got == wanted, f"case {number}"


def _strides(x):
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]
