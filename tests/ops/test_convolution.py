from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.ops.gradients import assert_cases_match_cpu
from torch_weft.dispatch import inference

pytestmark = pytest.mark.usefixtures("compiled")


def test_transposed_groups_to_second_order():
    convolve = partial(F.conv_transpose2d, stride=2, padding=3, output_padding=1, groups=2)
    inputs = [torch.randn(shape).double() for shape in ((1, 4, 5, 4), (4, 3, 2, 3), (6,))]
    assert_cases_match_cpu([(convolve, *inputs)], order=2)


def test_depthwise_and_grouped_with_every_geometry():
    geometry = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
    x = torch.randn(2, 4, 6, 7).double()
    cases = [
        (partial(F.conv2d, groups=4, **geometry), x, (4, 1, 3, 2)),
        (partial(F.conv2d, groups=4, **geometry), x, (8, 1, 3, 2)),
        (partial(F.conv2d, groups=2, **geometry), x, (6, 2, 3, 2)),
        (partial(F.conv_transpose2d, groups=4, output_padding=(1, 0), **geometry), x, (4, 1, 3, 2)),
        (partial(F.conv_transpose2d, groups=4, stride=2, padding=3), x, (4, 1, 2, 2)),
        (partial(F.conv_transpose2d, groups=2, **geometry), x, (4, 1, 3, 2)),
        (partial(F.conv1d, groups=4, padding=3), x[:, :, 0], (4, 1, 4)),
    ]
    assert_cases_match_cpu([(f, x, torch.randn(shape).double()) for f, x, shape in cases])


@pytest.mark.parametrize("groups", [1, 6], ids=["pointwise", "depthwise"])
def test_the_layers_of_mobile_networks(groups):
    """Strides that leave rows unread, more padding than reach, and batches of every kind."""
    cases = []
    for size, taps, stride, padding, dilation in [
        ((8, 6, 10, 9), 3, 2, 1, 1),
        ((13, 6, 8, 8), 3, (3, 1), 0, (1, 2)),
        ((24, 6, 3, 3), 2, 2, 3, 1),
        ((4, 6, 7, 7), 7, 1, 3, 1),
        ((1, 6, 12), 4, 3, 4, 2),
        ((2, 6, 4, 5, 3), 3, 2, 1, 1),
    ]:
        rank = len(size) - 2
        weight = (5, 6, *[1] * rank) if groups == 1 else (6, 1, *[taps] * rank)
        geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        convolve = partial(getattr(F, f"conv{rank}d"), **geometry)
        cases.append((convolve, *(torch.randn(s).double() for s in (size, weight, weight[:1]))))
    transposed = partial(F.conv_transpose2d, stride=2, padding=1, output_padding=1)
    cases.append((transposed, torch.randn(2, 3, 4, 4).double(), torch.randn(3, 5, 1, 1).double()))
    assert_cases_match_cpu(cases)


def test_padding_and_pooling_between_convolutions():
    def after_convolution(layer):
        return lambda x, weight: layer(F.conv2d(x, weight)).tanh()

    layers = [
        partial(F.pad, pad=(0, 1, 2, -1), value=0.5),
        partial(F.pad, pad=(1, 0)),
        partial(F.pad, pad=(0, 1, 0, 1, 2, 0)),
        partial(F.max_pool2d, kernel_size=2),
        partial(F.max_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True),
        partial(F.max_pool2d, kernel_size=(9, 2), dilation=(1, 2)),
        lambda x: F.max_pool2d(x.log(), 2),  # with NaN
    ]
    x, weight = torch.randn(2, 3, 11, 8), torch.randn(4, 3, 1, 1)
    cases = [(after_convolution(layer), x, weight) for layer in layers]
    assert_cases_match_cpu(cases, order=0)
    assert_cases_match_cpu(cases[:4])


def test_integer_complex_and_empty_operands():
    x, weight, bias = torch.randn(2, 2, 5), torch.randn(3, 2, 2), torch.randn(3)

    def private(x, weight):
        flags = False, False, True, True
        return torch._convolution(x, weight, None, [2], [1], [1], False, [0], 1, *flags)

    assert_cases_match_cpu(
        [
            (F.conv1d, (x * 2**40).long(), (weight * 99).long()),
            (F.conv1d, x * (1 + 2j), weight * (2 - 1j), bias * 1j),
            (F.conv1d, x[:0], weight, bias),
            (F.conv1d, x[:, :0], weight[:, :0], bias),
            (private, x, weight),
        ]
    )


def test_large_calls_keep_channels_last_as_the_cpu_does(monkeypatch):
    monkeypatch.setattr(inference, "MAX_PROBE_ELEMENTS", 0)
    x, weight, vector = (torch.randn(s) for s in ((2, 4, 5, 6), (4, 4, 1, 1), (4,)))
    last = x.to(memory_format=torch.channels_last)
    volume = torch.randn(2, 4, 3, 3, 3).to(memory_format=torch.channels_last_3d)
    cube = torch.randn(4, 4, 2, 2, 2)
    layers = [
        lambda x: F.batch_norm(x, None, None, training=True),
        # Off the CPU, autograd makes the operands of this gradient contiguous.
        lambda x: F.group_norm(x.detach(), 2),
        partial(F.max_pool2d, kernel_size=2),
        partial(F.avg_pool2d, kernel_size=2),
        partial(F.adaptive_avg_pool2d, output_size=2),
        partial(F.interpolate, scale_factor=2, mode="bilinear"),
        partial(F.pad, pad=(1, 1, 1, 1), mode="reflect"),
    ]
    cases = [
        (F.conv2d, last, weight, vector),
        (F.conv2d, x, weight.to(memory_format=torch.channels_last)),
        (F.conv_transpose2d, last, weight),
        (F.conv3d, volume, cube),
        (F.conv3d, volume.double(), cube.double()),
    ]
    assert_cases_match_cpu(cases + [(layer, last) for layer in layers], strides=True)
