"""Run in a process of its own: SPMD on four virtual devices."""

import sys

import jax
import pytest
import torch

import torch_weft
from tests.distributed import gpt
from tests.distributed.jobs import run_checks
from tests.helpers import assert_same
from torch_weft.spmd import Mesh, device_count, mark_sharding, shard_shape


def line():
    return Mesh(range(4), (4,), ("x",))


def bytes_on_last_device():
    torch_weft.synchronize()
    shards = [shard for array in jax.live_arrays() for shard in array.addressable_shards]
    on_last = [shard.data for shard in shards if shard.device.id == 3]
    return sum({data.unsafe_buffer_pointer(): data.nbytes for data in on_last}.values())


def train(model, mesh, batch_axis, wrap=lambda step: step):
    optimizer = gpt.new_optimizer(model)
    step = wrap(gpt.training_step(model, optimizer))
    for index in range(gpt.STEPS):
        if index == gpt.STEPS - 2:
            torch_weft.reset_metrics()
        step(mark_sharding(gpt.batch(index).to("weft"), mesh, (batch_axis, None)))
    assert torch_weft.metrics().compiles == 0, torch_weft.explain()
    return optimizer


def check_sharded_parameters_take_a_quarter_each():
    model, before = gpt.new_model().to("weft"), bytes_on_last_device()
    for parameter in model.parameters():
        mark_sharding(parameter, line(), ("x", None)[: parameter.ndim])
    optimizer = train(model, line(), "x")
    everything = 3 * sum(p.nbytes for p in model.parameters())  # with Adam's two moments
    share = (bytes_on_last_device() - before) / everything
    print(f"a device holds {share:.3f} of the parameters and optimizer state")
    assert 0.25 <= share < 0.275
    assert all(shard_shape(s["exp_avg"]) == shard_shape(p) for p, s in optimizer.state.items())
    gpt.assert_trained(model.parameters())


def check_data_parallel():
    model = gpt.new_model().to("weft")
    loss = model(mark_sharding(gpt.batch(0).to("weft"), line(), ("x", None)))
    assert "all-reduce" in torch_weft.hlo(loss, optimized=True)
    del loss
    train(model, line(), "x")
    gpt.assert_trained(model.parameters())


def check_tensor_parallel_in_a_compiled_step():
    mesh = Mesh(range(4), (2, 2), ("data", "model"))
    model = gpt.new_model().to("weft")
    block = model.block
    for layer in (block.query, block.key, block.value, block.up):
        mark_sharding(layer.weight, mesh, ("model", None))
    for layer in (block.mix, block.down):
        mark_sharding(layer.weight, mesh, (None, "model"))
    block.up.register_forward_hook(lambda *call: mark_sharding(call[-1], mesh, (0, None, 1)))
    train(model, mesh, "data", wrap=torch_weft.compile)
    assert torch_weft.metrics().replays == 2, torch_weft.explain()
    assert (shard_shape(block.up.weight), shard_shape(block.down.weight)) == ((32, 16), (16, 32))
    gpt.assert_trained(model.parameters())


def check_a_mark_outlasts_the_value():
    values = torch.arange(32.0).view(8, 4)
    x = mark_sharding(torch.zeros(8, 4, device="weft"), line(), ("x", None))
    for write in (lambda: x.copy_(values), lambda: x.fill_(2), lambda: x[1].add_(1)):
        write()
        assert shard_shape(x) == (2, 4)
    assert_same(x[:2, 0], torch.tensor([2.0, 3.0]))
    assert shard_shape(mark_sharding(x, line(), (None, "x"))) == (8, 1)


def check_views_and_uneven_sizes():
    values = torch.arange(48.0).view(6, 8)
    transposed = mark_sharding(values.to("weft").t(), line(), ("x", None))
    uneven = mark_sharding(values.to("weft") + 0, line(), ("x", None))
    part = mark_sharding(values.to("weft")[:4], line(), ("x", None))
    assert [shard_shape(x) for x in (transposed, uneven, part)] == [(2, 6), (6, 8), (1, 8)]
    assert_same([uneven @ transposed, part.sum(0)], [values @ values.t(), values[:4].sum(0)])


def check_errors_still_surface():
    table = mark_sharding(torch.ones(8, 4, device="weft"), line(), ("x", None))
    with pytest.raises(IndexError):
        torch.nn.functional.embedding(torch.tensor([8], device="weft"), table).cpu()
    assert table.sum().item() == 32


def check_bad_arguments():
    x = torch.ones(4, 4, device="weft")
    assert device_count() == 4
    for message, call in {
        "do not fill": lambda: Mesh(range(4), (3,)),
        "virtual_devices=8": lambda: Mesh(range(8), (8,)),
        "distinct name": lambda: Mesh(range(4), (2, 2), ("x", "x")),
        "each of 2 dimensions": lambda: mark_sharding(x, line(), ("x",)),
        "no axis 'y'": lambda: mark_sharding(x, line(), ("y", None)),
        "only one dimension": lambda: mark_sharding(x, line(), ("x", "x")),
        "got one on cpu": lambda: mark_sharding(x.cpu(), line(), ("x", None)),
        "another order": lambda: mark_sharding(x, Mesh([3, 2, 1, 0], (4,)), (0, None)),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


if __name__ == "__main__":
    torch_weft.configure(platform="cpu", virtual_devices=4)
    run_checks(globals(), *sys.argv[1:])
