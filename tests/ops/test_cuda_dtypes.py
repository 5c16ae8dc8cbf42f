"""The dtypes that CUDA's kernels take and the CPU's refuse."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import assert_same
from tests.ops.gradients import with_gradients


def test_integers_and_booleans_as_on_cuda(mode):
    experts = torch.tensor([0, 7, 7, 3, 9], dtype=torch.int32).to("weft")
    counts = torch.histc(experts, 8, 0, 7)
    assert_same(counts, torch.tensor([1, 0, 0, 1, 0, 0, 0, 2], dtype=torch.int32))
    flags = torch.eye(2, dtype=torch.bool)
    assert_same([flags.to("weft").abs(), flags.to("weft").trace()], [flags, torch.tensor(2)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.avg_pool3d(x, 2),
        lambda x: F.interpolate(x, 3, mode="bilinear", antialias=True),
        lambda x: F.multi_margin_loss(x[0, 0], torch.arange(4, device=x.device)),
        lambda x: F.multilabel_margin_loss(x[0, 0], torch.eye(4, device=x.device).long()),
    ],
)
def test_half_precision_as_on_cuda(function, mode):
    x = torch.randn(1, 2, 4, 4).bfloat16()
    expected = with_gradients(lambda x: function(x.float()).bfloat16(), [x], "cpu")
    assert_same(with_gradients(function, [x], "weft"), expected)


def test_in_place_and_out_forms(mode):
    flags, counts = torch.eye(2).bool().to("weft"), torch.zeros(0, dtype=torch.int32).to("weft")
    assert flags.abs_() is flags and torch.histc(flags.int(), 2, 0, 1, out=counts) is counts
    assert_same([flags, counts], [torch.eye(2).bool(), torch.tensor([2, 2], dtype=torch.int32)])


@pytest.mark.parametrize("inplace", [False, True])
def test_rrelu_in_float16(inplace, mode):
    x = torch.tensor([-4.0, -1.0, 2.0], dtype=torch.float16).to("weft").requires_grad_()
    result = F.rrelu(x * 1, 0.25, 0.5, training=True, inplace=inplace)
    [slopes] = torch.autograd.grad(result.sum(), x)
    assert_same(result, (slopes * x).cpu())
    assert slopes[2] == 1 and ((slopes[:2] >= 0.25) & (slopes[:2] <= 0.5)).all()


def test_complex_sums_that_skip_nan(mode):
    x = torch.tensor([[1 + 2j, complex(3, torch.nan)], [4j, 5]]).to("weft")
    out = torch.zeros(2, dtype=x.dtype).to("weft")
    results = [x.nansum(), x.nanmean(1), torch.nansum(x, 0, out=out)]
    assert_same(results, list(map(torch.tensor, (6 + 6j, [1 + 2j, 2.5 + 2j], [1 + 6j, 5]))))
