"""The parts of the CUDA path that can run without a GPU."""

import dataclasses
import math
import os
import time
import weakref

import jax
import numpy as np
import pytest
import torch

import torch_weft
from tests.helpers import assert_same, forget_everything
from torch_weft.compiler import pipeline
from torch_weft.dispatch.tensors import locate
from torch_weft.graph.layout import layout_of
from torch_weft.platforms import CUDA
from torch_weft.platforms.cpu import Cpu
from torch_weft.platforms.cuda import cold_attention
from torch_weft.runtime import backend, interpreter

pytestmark = pytest.mark.usefixtures("by_counts")


@pytest.mark.parametrize("most_scores", [99, 14], ids=["whole", "in blocks"])
@pytest.mark.parametrize("form", ["plain", "causal", "masked", "padded"])
def test_cold_attention_is_the_cpus(form, most_scores, monkeypatch):
    monkeypatch.setattr(cold_attention, "_MOST_SCORES", most_scores)
    query, grad = torch.randn(2, 2, 4, 5, 8)
    key, value = torch.randn(2, 2, 2, 7, 8)
    mask = torch.randn(2, 1, 5, 7).index_fill(2, torch.tensor(1), -math.inf)
    options = {"attn_mask": {"masked": mask, "padded": mask[:, :, :1]}.get(form), "scale": 0.3}

    def both_ways(forward, backward):
        saved = forward(query, key, value, 0.0, form == "causal", **options)
        return *saved, *backward(grad, query, key, value, *saved, 0.0, form == "causal", **options)

    expected = both_ways(*(getattr(torch.ops.aten, name) for name in cold_attention.KERNELS))
    assert_same(both_ways(*cold_attention.KERNELS.values()), expected)


def test_cold_attention_never_holds_all_scores():
    x = torch.randn(1, 1, 4096, 2)
    with torch.profiler.profile(profile_memory=True) as profile:
        cold_attention.gradients(x, x, x, x, *cold_attention.attend(x, x, x), 0.0, False)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 4 << 20


def test_an_auxiliary_result_that_cuda_leaves_empty_gets_its_recorded_layout():
    """As `log_sigmoid_forward`'s buffer."""
    layout = layout_of(torch.ones(2, 3))
    assert interpreter.adopt(torch.empty(0), layout).as_tensor().shape == (2, 3)


class Lagging(Cpu):
    """As on a GPU: XLA borrows PyTorch's memory, and each side's queued work is late."""

    is_host = False

    def __init__(self):
        self.queued, self.lent = [], []

    def before_launch(self, torch_device, needs_room):
        while self.queued:
            self.queued.pop(0)()

    def to_array(self, physical, device, sharding):
        self.lent.append(weakref.ref(physical.untyped_storage()))
        return super().to_array(physical, device, sharding)

    def to_donatable_array(self, physical, device, sharding):
        return jax.device_put(physical.numpy().copy(), sharding, may_alias=False)


@pytest.fixture
def lagging(cpu_platform, compiled, monkeypatch):
    platform = Lagging()
    monkeypatch.setattr(
        backend, "_backend", dataclasses.replace(backend.backend(), platform=platform)
    )
    yield platform
    torch_weft.synchronize()
    forget_everything()


def late(x, on_start=lambda: None):
    def wait():
        time.sleep(0.1)
        on_start()
        return np.float32(0)

    return torch_weft.call_jax(lambda x: x + jax.pure_callback(wait, np.float32(0)), x)


def test_an_uploads_source_outlives_the_launch_that_reads_it(lagging):
    were_alive = []
    result = late(torch.ones(4096).to("weft"), lambda: were_alive.append(bool(lagging.lent[0]())))
    torch_weft.sync()
    reuse = [torch.zeros(4096) for _ in range(8)]
    assert result.sum().item() == len(reuse[0]) and were_alive == [True]


def test_pytorchs_queued_reads_end_before_a_launch_overwrites_their_memory(lagging):
    x, seen = torch.ones(4096).to("weft") * 2, []
    torch_weft.synchronize()
    with torch_weft.configure(mode="eager"):
        x.sum()  # PyTorch now has a view of XLA's memory
    executions = torch_weft.metrics().executions
    lagging.queued.append(lambda: seen.append(torch_weft.metrics().executions))
    assert x.add_(1).sum().item() == 3 * 4096
    assert seen == [executions]


def test_pytorchs_cache_is_emptied_before_the_autotuner_runs(lagging, monkeypatch):
    order, compile = [], pipeline.compile
    monkeypatch.setattr(lagging, "before_launch", lambda _, needs_room: order.append(needs_room))
    monkeypatch.setattr(pipeline, "compile", lambda *a: order.append("compile") or compile(*a))
    with torch_weft.configure(disk_cache=False):
        assert torch.ones(7, 3).to("weft").neg().sum().item() == -21
    assert order[:2] == [True, "compile"]


def test_memory_that_pytorch_views_is_never_donated(lagging):
    x = torch.ones(4096).to("weft") * 2
    torch_weft.synchronize()
    buffer = locate(x)[0].buffer
    view, array = buffer.as_tensor(), buffer.array
    assert x.add_(1).sum().item() == 3 * 4096
    assert not array.is_deleted() and view.sum() == 2 * 4096


@pytest.mark.parametrize(
    ("given", "fraction"),
    [
        ({}, "1.0"),
        ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, "0.5"),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, None),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, None),
    ],
)
def test_a_pool_that_grows_may_take_the_whole_gpu(given, fraction, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(given))
    CUDA.prepare_process(keeps_freed_memory=False)
    assert os.environ.get("XLA_CLIENT_MEM_FRACTION") == fraction
