"""A torch_xla script for two devices: first a process for each, then one process over both."""

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr

from torch_weft.spmd import shard_shape


def replica(index, greeting):
    dist.init_process_group("xla", init_method="xla://")
    assert (xr.world_size(), xr.global_ordinal(), xr.local_ordinal()) == (2, index, index)
    x = torch.tensor([1.0, 2.0], device="xla") + 10 * index
    assert xm.all_reduce(xm.REDUCE_SUM, x, scale=0.5).tolist() == [6, 7]
    assert xm.all_gather(x).tolist() == [1, 2, 11, 12]
    assert xm.all_to_all(x, 0, 0, 2).tolist() == [[1, 11], [2, 12]][index]
    assert xm.reduce_scatter(xm.REDUCE_SUM, x, 1.0, 0, 2).tolist() == [[12], [14]][index]
    assert xm.collective_permute(x, [[0, 1], [1, 0]]).tolist() == [[11, 12], [1, 2]][index]
    xm.all_reduce(xm.REDUCE_MUL, [x])
    assert x.tolist() == [11, 24]
    assert xm.rendezvous("names", b"ab"[index:]) == [b"ab", b"b"]
    assert xm.mesh_reduce("total", torch.tensor(index + 1, device="xla"), sum).item() == 3

    model = torch.nn.Linear(1, 1, bias=False).to("xla")
    torch.nn.init.constant_(model.weight, 5 + index)
    xm.broadcast_master_param(model)
    model(torch.full((1,), 1.0 + 2 * index, device="xla")).backward()
    xm.optimizer_step(torch.optim.SGD(model.parameters(), lr=1), barrier=True)
    assert model.weight.item() == 5 - (1 + 3) / 2
    xm.master_print(greeting, "from", index, flush=True)


def over_a_mesh():
    xr.use_spmd()
    mesh = xs.Mesh(range(xr.global_runtime_device_count()), (2,), ("data",))
    weight = torch.ones(2, 4, device="xla")
    xs.mark_sharding(weight, mesh, (None, "data"))
    spec = xs.ShardingSpec(mesh, ("data", None))
    for x, labels in pl.MpDeviceLoader(
        [(torch.ones(6, 2), torch.ones(6))], "xla", input_sharding=spec
    ):
        print(shard_shape(x), shard_shape(labels), shard_shape(weight), (x @ weight).sum().item())


if __name__ == "__main__":
    torch_xla.launch(replica, args=("hello",))
    over_a_mesh()
