"""Every operator that declares its axes, on PyTorch's samples below a bound."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_weft
from tests.conformance import cases
from tests.conformance.database import entries
from tests.conformance.known import IS_LISTED_RELEASE
from tests.helpers import ROOT, assert_same
from tests.sizes.padding import poisoned_padding
from tests.sizes.samples import check_entry
from torch_weft.compiler.rules import schemas
from torch_weft.compiler.rules.table import RULES

# Each line has an entry of the database, a suite, and operators that it reaches while padded.
LINES = [line.split() for line in (ROOT / "tests/sizes/entries.txt").read_text().splitlines()]
VARIATIONS = 3
aten = torch.ops.aten
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


def attention(t, batch, queries, keys, mask=None, **options):
    operands = t(batch, 4, queries, 6), t(batch, 2, keys, 6), t(batch, 2, keys, 6)
    mask = mask and mask(torch.randn(batch, 1, queries, keys).to(operands[0].device))
    return F.scaled_dot_product_attention(*operands, mask, enable_gqa=True, **options)


def recurrent(kind, t, batch, length, **options):
    x = t(length, batch, 3)
    output, last = kind(3, 5, bidirectional=True, **options).to(x.device)(x)
    return output.sum(2) + last[0].sum()


def int8_product(t, rows):
    x, weight = t(rows, 32).detach(), (t(8, 32).detach() * 9).to(torch.int8)
    return aten._weight_int8pack_mm(x, weight, t(8).detach())


def resized(mode, rank, t, batch, *_):
    return F.interpolate(t(batch, 2, *[6] * rank), 4, mode=mode, antialias="nearest" not in mode)


def written(x):
    y = x * 2
    y[:, 1::2] = x[:, -1:] + x[1, 2]
    return y[1:, 2:-1] * x[:-1, 3:]


# What the database has no sample for, or none that can grow. Each is named for its operators.
CALLS = {
    f"{ATTENTION} {ATTENTION}_backward": attention,
    f"{ATTENTION}: causal": lambda t, b, n, _: attention(t, b, n, n, is_causal=True),
    f"{ATTENTION}: causal, two lengths": lambda t, b, n, m: attention(t, b, m, n, is_causal=True),
    f"{ATTENTION}: added mask": lambda *given: attention(*given, mask=lambda x: x),
    f"{ATTENTION}: mask of keys": lambda *given: attention(*given, mask=lambda x: x[:, :, :1] > -1),
    "recurrence recurrence_backward": lambda t, b, n, _: recurrent(torch.nn.LSTM, t, b, n),
    "recurrence: GRU": lambda t, b, n, _: recurrent(torch.nn.GRU, t, b, n),
    "fence": lambda t, b, n, _: checkpoint(torch.sin, t(b, n), use_reentrant=False).cos(),
    "_weight_int8pack_mm": lambda t, b, n, _: int8_product(t, b * n),
    "_addmm_activation": lambda t, _, n, m: aten._addmm_activation(
        t(4).detach(), t(n, m).detach(), t(m, 4).detach()
    ),
    "native_batch_norm": lambda t, b, n, _: F.batch_norm(
        t(b, 3, n), t(3).detach(), t(3).detach().abs(), t(3), t(3), training=True
    ),
    "_aminmax": lambda t, b, n, _: torch.stack(aten._aminmax(t(b, n).detach(), 1)),
    "_logcumsumexp": lambda t, b, n, _: aten._logcumsumexp(t(b, n).detach(), 1),
    "_adaptive_avg_pool3d _adaptive_avg_pool3d_backward": lambda t, b, *_: F.adaptive_avg_pool3d(
        t(b, 2, 3, 3, 3), 2
    ),
    "select_backward slice_backward copy": lambda t, b, n, _: written(t(b, n, 3)),
}
for _name, _mode, _rank in (
    ("_upsample_bicubic2d_aa", "bicubic", 2),
    ("_upsample_lanczos2d_aa", "lanczos", 2),
    ("_upsample_nearest_exact1d", "nearest-exact", 1),
    ("_upsample_nearest_exact2d", "nearest-exact", 2),
    ("upsample_nearest2d", "nearest", 2),
):
    if hasattr(aten, _name):
        CALLS[f"{_name} {_name}_backward"] = functools.partial(resized, _mode, _rank)


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "suite", "reached"), [(*line[:2], line[2:]) for line in LINES])
def test_entry_matches_the_cpu_below_a_bound(name, suite, reached, compiles):
    if name not in entries("operators") and not IS_LISTED_RELEASE:
        pytest.skip("this release of PyTorch has no such entry")
    _, operators = check_entry(name, getattr(cases, suite), VARIATIONS, compiles)
    assert set(reached) <= set(map(schemas.base_name, operators)) or not IS_LISTED_RELEASE


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CALLS)
def test_call_matches_the_cpu_below_a_bound(name, compiles):
    def run(device, batch, length, other):
        torch.manual_seed(0)
        leaves = []

        def tensor(*shape):
            leaves.append(torch.randn(shape).to(device).requires_grad_())
            return leaves[-1]

        result = CALLS[name](tensor, batch, length, other)
        if not result.requires_grad:
            return result.cpu()
        gradients = torch.autograd.grad(
            result, leaves, torch.randn(result.shape).to(device), materialize_grads=True
        )
        return torch_weft.to_host([result.detach(), *gradients])

    with poisoned_padding(compiles) as seen:
        for sizes in (6, 13, 23), (5, 11, 29), (3, 9, 17), (4, 14, 19):
            assert_same(run("weft", *sizes), run("cpu", *sizes), rtol=1e-4, atol=1e-4)
    assert len(seen.graphs) >= 2
    assert set(name.split(":")[0].split()) <= set(map(schemas.base_name, seen.operators))


def test_the_entries_reach_every_operator_that_declares_its_axes():
    declared = {schemas.base_name(op) for op, rule in RULES.items() if rule.axes}
    reached = {operator for line in LINES for operator in line[2:]}
    reached |= {operator for names in CALLS for operator in names.split(":")[0].split()}
    assert not declared - reached
