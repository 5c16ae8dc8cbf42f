"""torch_xla's collectives. `pin_layout` is accepted and ignored: each is a program of its own."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torch_weft import api, distributed
from torch_weft.compat import processes
from torch_weft.distributed.functional import Groups

Tensor = torch.Tensor
_Value = TypeVar("_Value")
_Result = TypeVar("_Result")


def _group_size(groups: Groups) -> int:
    rank = processes.global_ordinal()
    return next((len(group) for group in groups or () if rank in group), processes.world_size())


def _check_count(name: str, count: int, groups: Groups) -> None:
    if count != _group_size(groups):
        raise ValueError(f"{name} is {count}, but the group has {_group_size(groups)} replicas")


def _into(output: Tensor | None, result: Tensor) -> Tensor:
    return result if output is None else output.copy_(result)


def all_reduce(
    reduce_type: str,
    inputs: Tensor | Sequence[Tensor],
    scale: float = 1.0,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Tensor | Sequence[Tensor]:
    """One tensor gives a new one. The tensors of a list are reduced in place."""
    processes.join()
    op = "product" if reduce_type == "mul" else reduce_type
    if isinstance(inputs, Tensor):
        return distributed.all_reduce(inputs, op, scale=scale, groups=groups)
    with torch.no_grad():
        results = distributed.all_reduce(list(inputs), op, scale=scale, groups=groups)
        for tensor, result in zip(inputs, results, strict=True):
            tensor.copy_(result)
    return inputs


def all_gather(
    value: Tensor,
    dim: int = 0,
    groups: Groups = None,
    output: Tensor | None = None,
    pin_layout: bool = True,
) -> Tensor:
    processes.join()
    return _into(output, distributed.all_gather(value, dim, groups=groups))


def reduce_scatter(
    reduce_type: str,
    input: Tensor,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: Tensor | None = None,
    pin_layout: bool = True,
) -> Tensor:
    if reduce_type != "sum":
        raise NotImplementedError(f"reduce_scatter only sums: for {reduce_type!r}, use all_reduce")
    _check_count("shard_count", shard_count, groups)
    processes.join()
    return _into(output, distributed.reduce_scatter(input, scatter_dim, scale=scale, groups=groups))


def all_to_all(
    value: Tensor,
    split_dimension: int,
    concat_dimension: int,
    split_count: int,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Tensor:
    _check_count("split_count", split_count, groups)
    processes.join()
    return distributed.all_to_all(value, split_dimension, concat_dimension, groups=groups)


def collective_permute(value: Tensor, pairs: Sequence[Sequence[int]]) -> Tensor:
    processes.join()
    return distributed.collective_permute(value, pairs)


def reduce_gradients(
    optimizer: torch.optim.Optimizer, groups: Groups = None, pin_layout: bool = True
) -> None:
    """Average the optimizer's gradients over the replicas."""
    if processes.world_size() > 1:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        gradients = [p.grad for p in parameters if p.grad is not None]
        all_reduce("sum", gradients, 1 / _group_size(groups), groups)


def broadcast_master_param(model: torch.nn.Module) -> None:
    if processes.world_size() > 1:
        processes.join()
        for tensor in (*model.parameters(), *model.buffers()):
            dist.broadcast(tensor.detach(), 0)


def _gather_objects(tag: str, value: _Value) -> list[_Value]:
    if processes.world_size() == 1:
        return [value]
    processes.join()
    gathered: list[Any] = [None] * processes.world_size()
    dist.all_gather_object(gathered, (tag, value))
    tags = [other for other, _ in gathered]
    if set(tags) != {tag}:
        raise RuntimeError(f"the replicas met with different tags: {tags}")
    return [value for _, value in gathered]


def rendezvous(tag: str, payload: bytes = b"", replicas: Sequence[int] = ()) -> list[bytes]:
    """Wait for every replica, and return their payloads in the order of their ordinals."""
    if replicas and sorted(replicas) != list(range(processes.world_size())):
        raise NotImplementedError(
            "a rendezvous takes every replica: use torch.distributed.new_group"
        )
    return _gather_objects(tag, payload)


def mesh_reduce(tag: str, data: _Value, reduce_fn: Callable[[list[_Value]], _Result]) -> _Result:
    """`reduce_fn` of the list of every replica's `data`, whose tensors are on the CPU."""
    return reduce_fn(_gather_objects(tag, api.to_host(data)))
