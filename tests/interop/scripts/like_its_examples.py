"""Training as torch_xla's examples do it. Each way must give the losses of a plain CPU loop."""

import functools
import math
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
import torch_xla
import torch_xla.core.xla_builder as xb
import torch_xla.core.xla_model as xm
import torch_xla.core.xla_op_registry as xor
import torch_xla.debug.profiler as xp
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
import torch_xla.test.test_utils as test_utils
import torch_xla.utils.serialization as xser
import torch_xla.utils.utils as xu
from torch import nn
from torch.testing import assert_close
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel as FSDP
from torch_xla.distributed.fsdp import checkpoint_module
from torch_xla.distributed.fsdp.wrap import (
    size_based_auto_wrap_policy,
    transformer_auto_wrap_policy,
)
from torch_xla.experimental.custom_kernel import flash_attention
from torch_xla.utils.checkpoint import checkpoint

STEPS = 3


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)

    @xp.trace_me("layer")
    def forward(self, x):
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        if not xm.is_xla_tensor(x):
            return x + F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1)[:, 0]
        return x + flash_attention(q, k, v, causal=True)[:, 0]


def job():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(16, 8), Layer(), Layer(), nn.Linear(8, 16))
    return model, xu.SampleGenerator(torch.randint(16, (2, 4, 6)).unbind(), STEPS)


def train(model, loader):
    optimizer, tracker, losses = torch.optim.SGD(model.parameters(), 0.1), xm.RateTracker(), []

    def report(step, loss):
        losses.append(loss.item())
        rates = tracker.rate(), tracker.global_rate()
        assert min(rates) > 0
        test_utils.print_training_update(loss.device, step, losses[-1], *rates, epoch=1)

    for step, (tokens, labels) in enumerate(loader):
        with xp.StepTrace("train", step_num=step):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
            loss.backward()
            optimizer.step()
            tracker.add(len(tokens))
            xm.add_step_closure(report, (step, loss))
    return losses


def check_training(prepare):
    expected, (model, loader) = train(*job()), job()
    found = train(prepare(model), pl.MpDeviceLoader(loader, torch_xla.device()))
    assert_close(found, expected, rtol=1e-5, atol=0)
    assert len(found) == STEPS


def sharded(index=0):
    by_size = functools.partial(size_based_auto_wrap_policy, min_num_params=200)
    by_class = functools.partial(transformer_auto_wrap_policy, transformer_layer_cls={Layer})

    def recomputed(module, **options):
        return FSDP(checkpoint_module(module), **options)

    def wrap(model, **options):
        model = FSDP(model, pin_layout_in_collective_ops=True, **options)
        assert sum(isinstance(module, FSDP) for module in model.modules()) >= 3
        return model

    check_training(functools.partial(wrap, auto_wrap_policy=by_size))
    check_training(
        functools.partial(wrap, auto_wrap_policy=by_class, auto_wrapper_callable=recomputed)
    )


def profiled(folder):
    torch_xla.experimental.eager_mode(True)
    torch_xla.backends.set_mat_mul_precision("highest")
    xp.start_trace(str(folder))
    check_training(lambda model: model.to("xla"))
    xp.stop_trace()
    [trace] = folder.rglob("*.xplane.pb")
    assert b"layer" in trace.read_bytes()


def helpers(folder):
    assert torch_xla.__version__ and xr.local_device_count() == 1
    [x] = xm.send_cpu_data_to_device(torch.ones(3, requires_grad=True), torch_xla.device())
    doubled = checkpoint(lambda x: 2 * x, x)
    xm.optimization_barrier_([doubled])
    assert doubled.requires_grad
    assert "func.func" in xm.get_stablehlo([doubled])
    xser.save({"x": xs.clear_sharding(doubled.detach())}, folder / "saved")
    assert xser.load(folder / "saved")["x"].tolist() == [2, 2, 2]
    assert 0 < xm.get_memory_info()["bytes_used"] < xm.get_memory_info()["bytes_limit"]
    assert xs.HybridMesh(ici_mesh_shape=(1, 1), dcn_mesh_shape=(1, 1)).size() == 1

    q, bias, ids = torch.randn(1, 2, 4, 8), torch.randn(1, 2, 4, 4), torch.tensor([[0, 0, 1, 1]])
    scores = ((q @ q.mT + bias) / 2).masked_fill(ids != ids.T, -math.inf)
    expected = scores.softmax(-1) @ q
    q, bias, ids = xm.send_cpu_data_to_device([q, bias, ids], "xla")
    assert_close(flash_attention(q, q, q, False, ids, ids, 0.5, ab=bias).cpu(), expected)


def user_computations():
    def shifted_rows(a, b, dimno):
        first = a.slice_in_dim(start_index=0, limit_index=1, dimno=dimno)
        return (first + b.slice_in_dim(1, 2, dimno)).tanh() * a.scalar_like(2)

    def doubled_until(x, limit):
        scalar = x.shape().as_scalar()
        add = xb.create_computation("add", lambda a, b: a + b, (scalar, scalar))

        def is_small(turns, x):
            return x.reduce_all(xb.Op.zero(x.builder(), scalar.dtype), add) < x.scalar_like(limit)

        def double(turns, x):
            return xb.Op.tuple([turns + turns.scalar_like(1), x + x])

        return xb.Op.mkwhile([xb.Op.scalar(x.builder(), 0, xb.Type.S64), x], is_small, double)

    def either(flag, x):
        return flag.mkconditional([x], lambda x: (x @ x).cast(xb.Type.S32), lambda x: x.cast("s32"))

    x = torch.arange(4.0).view(2, 2)
    on_device = x.to("xla")
    found = xor.register("shifted_rows", shifted_rows)(on_device, on_device, dimno=1)
    assert_close(found.cpu(), 2 * x.sum(1, keepdim=True).tanh())
    turns, grown = xor.register("doubled_until", doubled_until)(on_device, limit=40)
    assert_close([turns.cpu(), grown.cpu()], [torch.tensor(3), 8 * x])
    chosen = xor.register("either", either)(on_device.sum() > 0, on_device)
    assert_close(chosen.cpu(), (x @ x).int())
    assert_close(xb.call_jax(lambda a, b: a * b, (on_device,), {"b": 3}).cpu(), 3 * x)


if __name__ == "__main__":
    if sys.argv[2:] == ["fsdp"]:
        torch_xla.launch(sharded)
    else:
        profiled(Path(sys.argv[1]))
        helpers(Path(sys.argv[1]))
        user_computations()
        sharded()
    print("all passed")
