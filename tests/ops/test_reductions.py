"""Reductions, scans, sorting and searching, with ties, NaN and long rows."""

import math

import pytest
import torch

from tests.ops.batches import assert_all_match_cpu

NAN, INF = math.nan, math.inf
ROWS = torch.tensor(
    [
        [2, 1, 2, 1, 0, 2],
        [1, NAN, 3, -NAN, -INF, INF],
        [0.0, -0.0, 0.0, -1, -0.0, 1],
        [-INF] * 6,
        [NAN] * 6,
        [INF, 1, INF, -2, 5, 5],
    ]
)


def along_rows(names, x):
    return {
        name: (lambda x, name=name: getattr(torch, name)(x, dim=1), x) for name in names.split()
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_ties_and_nan(compiled, dtype):
    names = """amax aminmax argmax argmin count_nonzero cummax cummin cumprod cumsum logcumsumexp
        logsumexp max median min nansum prod sort std var"""
    x = ROWS.to(dtype)
    cases = along_rows(names, x) | along_rows("mode", x[~x.isnan().any(1)])
    cases |= along_rows("nanmedian", x[~x.isnan().all(1)])  # which NaN is taken is open
    cases["descending"] = (lambda x: x.sort(stable=True, descending=True), x)
    cases["largest"] = (lambda x: x.topk(3).values, x)
    cases["smallest"] = (lambda x: x.topk(5, largest=False).values, x)
    cases["kthvalue"] = (lambda x: x.kthvalue(5).values, x)
    assert_all_match_cpu(cases)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
def test_extreme_integers(compiled, dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    x = torch.tensor([[high, low, high - 1, 0, low, 1]], dtype=dtype)
    cases = along_rows("cummax cummin cumsum median mode prod sort sum", x)
    cases["descending"] = (lambda x: x.sort(stable=True, descending=True), x)
    cases["empty median"] = (lambda x: x[:0].median(), x)
    assert_all_match_cpu(cases)


def test_long_rows(compiled):
    x = torch.rand(4, 40_000)
    with_nan = x.clone()
    with_nan[1, 777], with_nan[2], with_nan[3] = NAN, INF, -INF
    cases = along_rows("cumsum logsumexp mean median sum var", x)
    cases["sort"] = (lambda x: x.sort(stable=True), x)
    cases |= along_rows("amax amin cummax logsumexp max softmax", with_nan)
    cases["max of all"] = (lambda x: (x.max(), x.min(), x.amax(0), x.norm(INF)), with_nan)
    cases["topk"] = (lambda x: x.topk(5).values, with_nan)
    assert_all_match_cpu(cases)


def test_variance_of_equal_and_of_offset_elements(compiled):
    assert torch.full((41,), 0.1, device="weft").std().item() == 0
    assert_all_match_cpu({"offset": (torch.var, torch.randn(1000) + 1e5)})


def test_searching(compiled):
    boundaries, many = torch.tensor([-INF, -1, 0, 0, 1, 2, INF]), torch.randint(300, (2, 100))
    points = torch.tensor([0.0, 0.1, 0.5, 0.5, 1.0, 2.0, -1.0])
    cases = {
        "left": (torch.searchsorted, boundaries, ROWS),
        "right": (lambda b, x: torch.bucketize(x, b, right=True), boundaries, ROWS),
        "isin": (torch.isin, ROWS, ROWS[1]),
        "isin of many": (lambda x: torch.isin(x[0], x[1], invert=True), many),
        "histc": (lambda x: (x.histc(4, 0, 1), x.histc(3), x[:1].histc(3)), points),
        "narrow histc": (torch.histc, torch.randn(300).bfloat16()),
        "histogram": (lambda x: torch.histogram(x, 4, range=(0, 1), density=True), points),
    }
    assert_all_match_cpu(cases)
