"""PyTorch programs that follow or vary reports of wrong results from XLA.

Most need a combination of operators or a size, so each has inputs of its own.
"""

import math

import torch
import torch.nn.functional as F

from tests.ops.batches import assert_all_match_cpu

aten = torch.ops.aten
NAN, INF = math.nan, math.inf


def integers(*shape):
    return torch.randint(-100, 100, shape)


def spread(x):
    """With a zero between each two columns, which XLA sees as interior padding."""
    width = 2 * x.shape[1] - 1
    return aten.slice_backward(x, [len(x), width], 1, 0, width, 2)


def test_reports_on_moving_data(compiled):
    def write_then_roll(x):
        x = F.pad(x.flip(2).cumsum(2).flip(2), (-2, -3, 1, 2, -3, -1))
        x[15:, 5:9, 1:8] = x[:14, :4, :7] * 3 - 1
        return x.roll(3, 1)

    def roll_one_row(x):
        x = x + 1
        x[0] = x[0].roll(5)
        return x

    def flip_some_rows(x):
        x = x + 1
        x[1:] = x[1:].flip(0)
        return x[None].clone()

    def join_rows(x):
        across = torch.linalg.cross(x / (x * x).sum(-1, keepdim=True), x + 1)
        return torch.cat([torch.stack([across, x, across], -1)[..., 0, :], x.sum(-1, True)], -1)

    reports = {
        "openxla/xla#48715, a crop and a window": (
            lambda x: (F.pad(x, (-1, 0)).cumsum(1), F.pad(x, (-3, 2)).cummax(1)),
            integers(1, 20),
        ),
        "openxla/xla#48715, a crop and a convolution": (
            lambda x, w: F.conv1d(F.pad(x, (-2, 1)), w, padding=2),
            torch.randn(1, 1, 8),
            torch.randn(1, 1, 3),
        ),
        "openxla/xla#48714, holes in a window": (
            lambda x: (spread(x).cumsum(0), spread(x - 200.0).amax(0)),
            integers(64, 128),
        ),
        "openxla/xla#49119, a write and a roll": (write_then_roll, integers(33, 7, 16)),
        "openxla/xla#49121, a slice of a roll": (lambda x: x.roll(4)[5:] + 1, integers(9)),
        "openxla/xla#49176, a flip in place": (flip_some_rows, integers(9, 16)),
        "jax-ml/jax#10129, a roll in place": (roll_one_row, torch.randn(2, 100)),
        "jax-ml/jax#39120, padding read by a loop": (
            lambda x: F.pad(x, (0, 0, 0, 1)).unfold(0, 23, 19).cumsum(2).cumsum(0),
            torch.randn(60, 4),
        ),
        "jax-ml/jax#39157, a slice of a stack": (join_rows, torch.rand(1, 100, 3) + 1),
        "openxla/xla#44890, a transposed scatter": (
            lambda x, index, new: x.scatter_add(1, index, new).permute(2, 0, 1).contiguous(),
            torch.randn(4, 16, 8),
            torch.randint(16, (4, 5, 8)),
            torch.randn(4, 5, 8),
        ),
        "openxla/xla#45401, a gather from a scalar": (
            torch.take,
            torch.randn(()),
            torch.zeros(3, dtype=torch.int64),
        ),
        "openxla/xla#41173, a high rank": (
            lambda x: x.permute(*reversed(range(10))) * x + 1,
            torch.randn([2] * 10),
        ),
    }
    assert_all_match_cpu(reports)


def test_reports_on_algebra(compiled):
    def extremes():
        return torch.tensor([NAN, INF, -INF, 0, 1, -1, 89, 130, -200, 3e20])

    def select_by_sign(x):
        square = x * x
        return torch.where(square < 0, square.abs(), x), x.abs() < 0

    exponentials = (torch.exp, torch.exp2, torch.sinh, torch.cosh, lambda x: x.logaddexp(x + 1))
    exponentials += (torch.sigmoid, F.softplus, F.silu, F.elu, lambda x: x.softmax(0))
    reports = {
        "openxla/xla#42732, inverses": (lambda x: (x.exp().log(), (x * x).sqrt()), extremes()),
        "jax-ml/jax#38100, inverses": (lambda x: x.exp2().log2(), extremes()),
        "jax-ml/jax#37919, a root": (lambda x: x.square().abs().sqrt(), extremes()),
        "jax-ml/jax#7701, a power": (lambda x: x.pow(x * 0).log(), extremes()),
        "openxla/xla#17580, signs": (lambda x: (x.abs() >= 0, x * x >= 0), extremes()),
        "jax-ml/jax#4780, zero times NaN": (lambda x: x[3] + x.mean() * 0, extremes()),
        "jax-ml/jax#29537, exp of NaN": (
            lambda x: [function(x * NAN) for function in exponentials],
            torch.randn(13),
        ),
        "openxla/xla#44705, the angle of the origin": (
            lambda x: torch.atan2(*[((x != 0) ^ (x != 0)).float()] * 2),
            torch.arange(5),
        ),
        "openxla/xla#46628, squares that wrap": (
            select_by_sign,
            torch.tensor([-128, -12, 7, 12], dtype=torch.int8),
        ),
        "openxla/xla#46628, counts that wrap": (
            lambda x: torch.arange(200, device=x.device).to(x.dtype) < 0,
            torch.zeros(1, dtype=torch.int8),
        ),
        "openxla/xla#41605, narrowing": (lambda x: x.bfloat16().float(), torch.randn(100)),
        "jax-ml/jax#23007, a sum's error": (
            lambda x, y: y - ((x + y) - x),
            *torch.randn(2, 20).bfloat16(),
        ),
        "jax-ml/jax#39352, long arc tangents": (torch.atan, torch.randn(200)),
        "openxla/xla#44943, narrow gamma": (torch.igamma, *(torch.rand(2, 9) + 0.5).half()),
    }
    assert_all_match_cpu(reports)


def test_reports_on_products_and_reductions(compiled):
    reports = {
        "jax-ml/jax#39336, a scaled bias": (
            lambda a, b, bias: 0.1 * (a @ b + bias),
            torch.randn(100, 15),
            torch.randn(15, 32),
            torch.randn(32) * 100,
        ),
        "openxla/xla#46897, a bias along rows": (
            lambda a, bias, index: (a @ a + bias)[index],
            torch.randn(8, 8),
            torch.randn(8, 1),
            torch.arange(4),
        ),
        "openxla/xla#49123, groups of integers": (
            lambda x, w: F.conv2d(x, w, groups=2),
            integers(1, 4, 3, 3),
            integers(4, 2, 1, 1),
        ),
        "tensorflow#126892, a product, broadcast": (
            lambda x, w: F.avg_pool2d(F.conv2d(x, w), 2).prod(1).expand(2, 2, 3, 3) + 1,
            torch.rand(2, 3, 8, 8) / 4,
            torch.rand(4, 3, 3, 3),
        ),
        "tensorflow#125396, a sum over many axes": (torch.sum, torch.full((32, 40, 40, 3), 7.3)),
        "tensorflow#118179, equal values": (
            lambda x: (x.var(1), x - torch.var_mean(x, 1, keepdim=True)[1]),
            torch.full((2, 771), 7.5e10),
        ),
        "tensorflow#126893, zero among large factors": (torch.prod, torch.arange(50.0)),
        "openxla/xla#48119, NaN among the largest": (
            lambda x: x.topk(3).values,
            torch.cat([torch.randn(1100), torch.tensor([-NAN, INF])]),
        ),
    }
    assert_all_match_cpu(reports)


def test_log1p_keeps_its_last_digits(compiled):
    x = torch.linspace(-0.53, -0.28, 2000, dtype=torch.float64)
    report = {"jax-ml/jax#39707": (lambda x: (x.log1p(), x.atanh()), x)}
    assert_all_match_cpu(report, rtol=1e-15, atol=0)
