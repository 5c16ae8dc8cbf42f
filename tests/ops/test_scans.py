"""Running sums and products: the CPU's loop, and the tree that other platforms use."""

import math

import jax
import numpy as np
import pytest
import torch

from tests.ops.batches import assert_all_match_cpu
from torch_weft.compiler.rules.ops import scans

NAN, INF = math.nan, math.inf
EDGES = torch.tensor(
    [
        [0, 1e30, 1e30, 1e30, 2, 0, 1],
        [1e-30, 1e30, 1e30, 1e-30, 1e-30, -1e30, 3],
        [1, NAN, 3, 0, -INF, INF, 1],
        [2, INF, -1, 0, 1, -INF, 1],
        [-INF, -INF, 1, -INF, 2, 0, -1],
        [0, 0, -1, 1, 0, 0.5, 0],
    ]
)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64]
)
def test_sums_and_products_have_the_cpus_bits(compiled, dtype):
    x = torch.randn(3, 2000).relu().to(dtype)
    near_one = torch.full((20_000,), 1.0001, dtype=dtype)
    cases = {
        "long sums": (lambda x: (x.cumsum(1), x[0].cumsum(0), x.T.cumsum(0)), x),
        "short sums": (lambda x: x.cumsum(0), x),
        "long products": (lambda x: x.cumprod(0), near_one),
    }
    if not dtype.is_complex:
        cases["edges"] = (lambda x: (x.cumsum(1), x.cumprod(-1)), EDGES.to(dtype))
    assert_all_match_cpu(cases, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logcumsumexp_never_falls(compiled, dtype):
    x = (torch.randn(5000, dtype=dtype) * 10).masked_fill(torch.rand(5000) < 0.3, -INF)
    x[0] = 0
    rises = x.to("weft").logcumsumexp(0).diff().cpu()
    assert (rises >= 0).all()
    assert not rises[x[1:] == -INF].any()
    assert_all_match_cpu({"values": (lambda x: x.logcumsumexp(0), x)})


def test_sampling_by_running_sums_misses_empty_bins(compiled):
    weights = torch.randn(2000).relu().to("weft")
    running = weights.cumsum(0)
    assert weights[torch.searchsorted(running, running[running < running[-1]], right=True)].all()
    assert weights[torch.multinomial(weights, 20_000, replacement=True)].all()


def in_a_tree(scan, x, is_length_known):
    """Along the last axis, with JAX's 64-bit types off."""
    function = jax.jit(lambda x: scan(x, 1))
    if not is_length_known:
        rows = jax.ShapeDtypeStruct((len(x), *jax.export.symbolic_shape("n")), np.float32)
        function = jax.export.export(function)(rows).call
    return torch.from_numpy(np.array(function(x.numpy())))


def test_trees_go_the_way_of_each_step():
    x = torch.randn(2, 1000) * (torch.rand(2, 1000) < 0.5)
    x[0].abs_()
    sums = in_a_tree(scans.sums_in_a_tree, x, is_length_known=False)
    assert (sums.diff() * x[:, 1:] >= 0).all()
    assert not sums.diff()[x[:, 1:] == 0].any()
    torch.testing.assert_close(sums, x.cumsum(1))

    x = (x * 10).masked_fill(x == 0, -INF).index_fill(1, torch.tensor(0), 0)
    sums = in_a_tree(scans.log_sums_in_a_tree, x, is_length_known=False)
    assert (sums.diff() >= 0).all()
    assert not sums.diff()[x[:, 1:] == -INF].any()
    torch.testing.assert_close(sums, x.logcumsumexp(1))


def test_a_tree_of_products_does_not_drift():
    x = torch.stack([torch.full((50_000,), 1.0001), 1 + torch.randn(50_000) / 100])
    products = in_a_tree(scans.products_in_a_tree, x, is_length_known=False)
    torch.testing.assert_close(products, x.cumprod(1), rtol=1e-6, atol=0)


def test_trees_at_edges():
    for scan, reference in (
        (scans.sums_in_a_tree, torch.cumsum),
        (scans.products_in_a_tree, torch.cumprod),
        (scans.log_sums_in_a_tree, torch.logcumsumexp),
    ):
        actual = in_a_tree(scan, EDGES, is_length_known=True)
        torch.testing.assert_close(actual, reference(EDGES, 1), equal_nan=True)
