"""A script for many devices also runs on one."""

import pytest
import torch
import torch.distributed as dist

from tests.helpers import assert_same
from torch_weft import distributed, spmd


def test_functional_collectives_without_a_group(mode):
    x = torch.arange(4.0).to("weft").requires_grad_()
    y = distributed.all_to_all(distributed.all_gather(distributed.all_reduce(x, scale=2)), 0, 0)
    distributed.collective_permute(y, [(0, 0)]).sum().backward()
    assert (distributed.rank(), distributed.world_size()) == (0, 1)
    assert_same([y, x.grad], [torch.arange(4.0) * 2, torch.full((4,), 2.0)])


def test_a_rank_that_forgot_to_join_is_told(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        distributed.all_reduce(torch.ones(2, device="weft"))


def test_a_group_of_one():
    dist.init_process_group("weft", store=dist.HashStore(), rank=0, world_size=1)
    try:
        x, gathered = torch.arange(3.0).to("weft"), torch.empty(3, device="weft")
        dist.all_reduce(x)
        dist.all_gather([gathered], x)
        dist.barrier()
        assert dist.get_backend() == "weft"
        assert_same(gathered, torch.arange(3.0))
    finally:
        dist.destroy_process_group()


def test_a_mesh_of_one():
    x = spmd.mark_sharding(torch.ones(4, 2, device="weft"), spmd.Mesh([0], (1,)), (0, None))
    assert spmd.shard_shape(x) == (4, 2)
