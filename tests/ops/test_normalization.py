import pytest
import torch
import torch.nn.functional as F

from tests.helpers import assert_matches_cpu, assert_same
from tests.ops.gradients import assert_cases_match_cpu, with_gradients

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("_native_batch_norm_legit", [True]),
        ("_native_batch_norm_legit", [False]),
        ("_native_batch_norm_legit_functional", [True]),
        ("_native_batch_norm_legit_no_training", []),
        ("_batch_norm_with_update", []),
        ("_batch_norm_with_update_functional", []),
        ("_batch_norm_no_update", []),
    ],
)
def test_batch_norm_variants(compiled, name, flags):
    def normalize(x, weight, bias):
        running = [torch.full((3,), value, device=x.device) for value in (0.5, 2.0)]
        result, *others = getattr(aten, name)(x, weight, bias, *running, *flags, 0.1, 1e-5)
        return result, [other.detach() for other in others], running

    assert_cases_match_cpu([(normalize, torch.randn(4, 3, 2), *torch.randn(2, 3))])


def test_evaluation_leaves_the_running_statistics_alone(mode):
    def program(device):
        shared = torch.ones((), device=device).expand(3)  # which nothing may write to
        return F.batch_norm(torch.arange(6.0, device=device).view(2, 3), shared, shared)

    assert_matches_cpu(program)


def test_weight_norm_and_rms_norm(compiled):
    x = torch.randn(3, 2, 4).double()
    assert_cases_match_cpu(
        [
            (lambda v, g: torch._weight_norm(v, g, 0), x, x[:, :1, :1].clone()),
            (lambda v, g: torch._weight_norm(v, g, 2), x, x[:1, :1].clone()),
        ]
    )
    assert_cases_match_cpu([(lambda x, w: F.rms_norm(x, (4,), w), x, x[0, 0])], order=2)


def test_the_steps_of_sync_batch_norm_add_up_to_batch_norm(compiled):
    x, (weight, bias) = torch.randn(5, 3, 2), torch.randn(2, 3)
    running = [torch.zeros(3), torch.ones(3)]
    on_device = [v.to("weft") for v in running]
    expected = with_gradients(
        lambda x, *affine: F.batch_norm(x, *running, *affine, True), (x, weight, bias), "cpu"
    )
    grads = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to("weft").split(3)
    shards, weight, bias = x.to("weft").split(3), weight.to("weft"), bias.to("weft")
    counts = torch.tensor([6.0, 4.0], device="weft")

    local = map(torch.stack, zip(*(torch.batch_norm_stats(s, 1e-5) for s in shards), strict=True))
    saved = torch.batch_norm_gather_stats_with_counts(
        shards[0], *local, *on_device, 0.1, 1e-5, counts
    )
    result = torch.cat([torch.batch_norm_elemt(s, weight, bias, *saved, 1e-5) for s in shards])
    pairs = list(zip(grads, shards, strict=True))
    sums = [torch.batch_norm_backward_reduce(*p, *saved, weight, True, True, True) for p in pairs]
    sums = list(map(torch.add, *sums))
    parts = [torch.batch_norm_backward_elemt(*p, *saved, weight, *sums[:2], counts) for p in pairs]
    assert_same([result, torch.cat(parts), *sums[2:], *on_device], [*expected, *running])
