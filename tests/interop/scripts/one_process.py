"""A torch_xla script that names nothing of weft's. Each check prints its outcome."""

import copy
import io
import sys
import traceback

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.xla_backend
import torch_xla.runtime as xr
from torch import nn
from torch.testing import assert_close
from torch_xla.amp import GradScaler, autocast, syncfree

DEVICE = torch_xla.device()


def check_arguments():
    assert sys.argv[1:] == ["--flag", "value"] and sys.argv[0].endswith("one_process.py")


def check_device_strings():
    x = torch.ones(2)
    made = [x.to("xla"), x.to(device="xla:0"), x.to(torch.device("xla", 1), torch.float64)]
    made += [torch.tensor([1, 1], device="xla"), torch.ones_like(x, device=xm.xla_device())]
    made += [x.new_ones(2, device="xla"), nn.LayerNorm(2).to("xla").weight]
    with torch.device("xla"):
        made.append(torch.ones(2))
    torch.set_default_device("xla")
    made.append(torch.ones(2))
    torch.set_default_device(None)
    torch.save(x, file := io.BytesIO())
    made.append(torch.load(io.BytesIO(file.getvalue()), map_location="xla"))
    assert [(tensor.device, tensor.tolist()) for tensor in made] == [(DEVICE, [1, 1])] * len(made)
    assert made[0].to("xla") is made[0] and torch.ones(1).is_cpu
    assert torch.Generator("xla").device == DEVICE


def check_training():
    batches = [(torch.randn(4, 3), {"target": torch.randn(4, 1)}) for _ in range(3)]
    reference = nn.Linear(3, 1)
    model, logged = copy.deepcopy(reference).to("xla"), []

    def train(model, loader, step, log):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x, extra in loader:
            optimizer.zero_grad()
            loss = (model(x) - extra["target"]).square().mean()
            loss.backward()
            step(optimizer)
            log(loss)

    def log(loss):
        xm.add_step_closure(lambda loss: logged.append(loss.item()), args=(loss,))

    losses = []
    train(reference, batches, torch.optim.SGD.step, lambda loss: losses.append(loss.item()))
    train(model, pl.MpDeviceLoader(batches, DEVICE), xm.optimizer_step, log)
    assert logged == pytest.approx(losses)
    xm.save(model.state_dict(), file := io.BytesIO())
    assert_close(torch.load(io.BytesIO(file.getvalue())), reference.state_dict())


def check_steps_and_metrics():
    calls, x = [], torch.ones(3).to("xla")
    xm.wait_device_ops()
    met.clear_all()

    @torch_xla.compile
    def double(x):
        xm.add_step_closure(calls.append, ("closure",))
        calls.append("body")
        return x + x

    for _ in range(3):
        y = double(x)
    with torch_xla.step():
        y = x + x
    assert calls == ["body", "closure"] * 3 and y.tolist() == [2, 2, 2]
    assert (met.metric_data("CompileTime")[0], met.metric_data("ExecuteTime")[0]) == (1, 4)
    assert met.counter_value("CachedCompile") == 3 and "CompileTime" in met.metrics_report()


def check_random_state():
    torch_xla.manual_seed(5)
    first = torch.rand(2, device="xla")
    state = xm.get_rng_state()
    second = torch.rand(2, device="xla")
    xm.set_rng_state(state)
    assert torch.rand(2, device="xla").equal(second) and not first.equal(second)
    xm.set_rng_state(5)
    assert torch.rand(2, device="xla").equal(first)


def check_mixed_precision():
    weight = nn.Parameter(torch.ones(2, 2, device="xla"))
    optimizer, scaler = syncfree.SGD([weight], lr=0.25), GradScaler()
    with autocast(DEVICE):
        product = weight @ weight
    with torch.autocast("xla", dtype=torch.bfloat16):
        assert (weight @ weight).dtype == product.dtype == torch.bfloat16
    scaler.scale(product.float().sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert weight.tolist() == [[0, 0], [0, 0]]


def check_one_replica():
    seen = []
    torch_xla.launch(lambda *args: seen.append(args), args=("a",))
    assert seen == [(0, "a")]
    assert (xr.world_size(), xr.global_ordinal(), xm.is_master_ordinal()) == (1, 0, True)
    assert xm.all_reduce(xm.REDUCE_SUM, torch.ones(1).to("xla"), scale=3).item() == 3
    assert xm.mesh_reduce("sum", 2, sum) == 2 and xm.rendezvous("here", b"x") == [b"x"]
    dist.init_process_group("xla", init_method="xla://")
    assert dist.get_world_size() == 1


def check_missing_names():
    with pytest.raises(AttributeError, match=r"get_stablehlo_bytecode: use torch_weft\.export"):
        xm.get_stablehlo_bytecode()
    with pytest.raises(ImportError, match=r"use torch_weft\.call_jax"):
        import torch_xla.experimental.pallas  # noqa: F401
    with pytest.raises(ImportError, match=r"use torch_weft\.export"):
        from torch_xla.core.xla_model import get_stablehlo_bytecode  # noqa: F401


if __name__ == "__main__":
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            try:
                check()
                print(name, "passed")
            except Exception:
                traceback.print_exc()
