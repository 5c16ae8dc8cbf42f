"""An `out=` tensor of another shape: which elements of its base change, and who is warned."""

import warnings

import pytest
import torch

from tests.helpers import assert_same

VIEWS = {
    "as many, with gaps": lambda base: base[:2, 1:3],
    "as many, transposed": lambda base: base[:2, :2].t(),
    "a column": lambda base: base[:4, 1:2],
    "more": lambda base: base[:2, 1:4],
    "fewer": lambda base: base[1, 1:2],
    "none": lambda base: base[1, 1:1],
}


def numbers(out, *shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape).to(out.device)


# Each gives four numbers.
CALLS = {
    "arange": lambda out: torch.arange(4, out=out),
    "arange from": lambda out: torch.arange(1, 5, out=out),
    "range": lambda out: torch.range(1, 4, out=out),
    "linspace": lambda out: torch.linspace(1, 4, 4, out=out),
    "linspace of tensors": lambda out: torch.linspace(numbers(out), 4, 4, out=out),
    "logspace": lambda out: torch.logspace(1, 4, 4, 2, out=out),
    "eye": lambda out: torch.eye(1, 4, out=out),
    "full": lambda out: torch.full((4,), 7.0, out=out),
    "bernoulli": lambda out: torch.bernoulli(numbers(out, 4) ** 0, out=out),
    "neg": lambda out: torch.neg(numbers(out, 4), out=out),
    "sum": lambda out: torch.sum(numbers(out, 4, 3), 1, out=out),
    "kthvalue": lambda out: torch.kthvalue(numbers(out, 4, 3), 2, out=(out, out.long())),
}


def outcome(call, view, device):
    base = torch.zeros(4, 5, device=device)
    out = view(base)
    with warnings.catch_warnings(record=True, action="always") as caught:
        call(out)
    beginnings = [str(w.message)[:30] for w in caught if "resized" in str(w.message)]
    return base, out, out.stride(), len(beginnings), beginnings


@pytest.mark.parametrize("name", CALLS)
def test_out_of_another_shape_is_treated_as_on_the_cpu(name, compiled):
    on_weft, on_cpu = (
        {kind: outcome(CALLS[name], view, device) for kind, view in VIEWS.items()}
        for device in ("weft", "cpu")
    )
    assert_same(on_weft, on_cpu)


def test_normal_fills_an_out_that_its_means_broadcast_to():
    base = torch.zeros(2, 4, device="weft")
    torch.normal(torch.full((3,), 100.0, device="weft"), 1.0, out=base[:, 1:])
    assert (base > 50).tolist() == [[False, True, True, True]] * 2
    assert len(base.unique()) == 7


def test_a_resized_out_has_the_cpus_strides():
    def strides(device):
        factor, out = torch.eye(3, device=device), torch.empty(0, device=device)
        return torch.cholesky_solve(factor, factor, out=out).stride()

    assert strides("weft") == strides("cpu")


def test_an_out_of_the_right_shape_draws_no_warning():
    """The CPU is asked about made-up tensors, for which it may have another shape."""
    large, mask = torch.ones(70_000, device="weft"), torch.tensor([0, 1, 1], device="weft")
    with warnings.catch_warnings(action="error"):
        torch.cat([large, large], out=large.new_empty(140_000))
        assert torch.nonzero(mask, out=mask.new_empty(2, 1)).tolist() == [[1], [2]]
