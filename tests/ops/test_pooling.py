import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.ops.gradients import assert_cases_match_cpu

pytestmark = pytest.mark.usefixtures("compiled")


def test_max_pooling_breaks_ties_and_finds_nans_as_the_cpu_does():
    x = torch.randint(3, (2, 2, 9, 20)).float()
    x[0, 0] = -math.inf
    x[1, 0, 2:5, 3:6] = math.nan
    pool = partial(F.max_pool2d, return_indices=True)
    assert_cases_match_cpu(
        [
            (partial(pool, kernel_size=2), x),
            (partial(pool, kernel_size=3, stride=2, padding=1, ceil_mode=True), x),
            (partial(pool, kernel_size=(2, 10), stride=(3, 1), dilation=2), x[0]),
            (partial(F.max_pool1d, kernel_size=2, stride=3), x[0]),
            (partial(F.max_pool3d, kernel_size=2, ceil_mode=True, return_indices=True), x),
            (partial(F.adaptive_max_pool2d, output_size=(4, 2), return_indices=True), x),
            (partial(F.max_pool2d, kernel_size=2), x[:0]),
            (partial(pool, kernel_size=3, padding=1), torch.randint(-9, 0, (1, 5, 5))),
        ]
    )


def test_average_pooling():
    x = torch.randn(2, 3, 8, 20)
    padded = partial(F.avg_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True)
    assert_cases_match_cpu(
        [
            (partial(F.avg_pool2d, kernel_size=2), x),
            (padded, x),
            (partial(padded, count_include_pad=False), x),
            (partial(padded, divisor_override=-2), (x * 9).long()),
            (partial(F.avg_pool3d, kernel_size=(2, 3, 10), stride=(1, 2, 3)), x),
            (partial(F.adaptive_avg_pool2d, output_size=(11, 3)), x),
            (partial(F.adaptive_avg_pool3d, output_size=(2, 4, 1)), x),
        ]
    )


def test_fractional_pooling_and_unpooling():
    x, samples = torch.randn(2, 3, 9, 8), torch.rand(2, 3, 2)

    def fractional(x):
        return F.fractional_max_pool2d(x, (2, 3), (5, 4), None, True, samples.to(x.device))

    def round_trip(x):
        return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)

    assert_cases_match_cpu([(fractional, x), (round_trip, x)])


def test_unpooling_refuses_an_index_outside_the_plane():
    x, indices = torch.ones(1, 1, 2, device="weft"), torch.tensor([[[0, 8]]], device="weft")
    with pytest.raises(RuntimeError, match="invalid max index: 8"):
        F.max_unpool2d(x, indices, 2).cpu()
