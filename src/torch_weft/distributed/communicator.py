"""Collectives among a set of ranks, from weft tensors to new weft tensors, below autograd."""

import functools
import math
from collections.abc import Hashable, Sequence

import torch

from torch_weft.diagnostics.events import user_site
from torch_weft.diagnostics.metrics import counters
from torch_weft.dispatch.tensors import DEVICE, locate, resolved, tensor_over
from torch_weft.distributed import nodes, world
from torch_weft.graph.layout import row_major
from torch_weft.graph.nodes import Call
from torch_weft.graph.tape import Cell
from torch_weft.internals.lazy_jax import jax
from torch_weft.internals.torch_names import plain_kernels
from torch_weft.runtime import building, faults, launches
from torch_weft.runtime import ranks as all_ranks
from torch_weft.runtime.backend import backend
from torch_weft.runtime.buffers import Buffer
from torch_weft.runtime.ranks import Members, members_of
from torch_weft.scheduling.session import session

Tensor = torch.Tensor


class Communicator:
    """Get one from `communicator`. Ranks in arguments count within the group."""

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.size = len(ranks)
        self._members = Members(ranks)
        self.index = ranks.index(backend().rank) if self.size > 1 else 0

    def all_reduce(self, x: Tensor, reduction: str) -> Tensor:
        _check_reduction(x, reduction)
        return self._run(nodes.all_reduce, x, x.shape, reduction)

    def reduce_scatter(self, x: Tensor, reduction: str) -> Tensor:
        """This rank's share of the reduced elements, flat."""
        _check_reduction(x, reduction)
        return self._run(nodes.reduce_scatter, x, (x.numel() // self.size,), reduction)

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's tensor, stacked."""
        return self._run(nodes.all_gather, x, (self.size, *x.shape))

    def all_to_all(self, x: Tensor) -> Tensor:
        """The elements go to the ranks in equal runs."""
        return self._run(nodes.all_to_all, x, x.shape)

    def broadcast(self, x: Tensor, root: int) -> Tensor:
        return self._run(nodes.broadcast, x, x.shape, root)

    def permute(self, x: Tensor, pairs: tuple[tuple[int, int], ...]) -> Tensor:
        """A rank that is nobody's target gets zeros."""
        if not pairs:
            return torch.zeros_like(x)
        return self._run(nodes.permute, x, x.shape, pairs)

    def _run(
        self, lower: nodes.Lowering, x: Tensor, shape: Sequence[int], *args: Hashable
    ) -> Tensor:
        check_dense(x)
        with session.lock, plain_kernels():
            x = resolved(x.to(DEVICE))
            if self.size == 1 or not x.numel():
                return x.reshape(shape).clone()
            cell, layout, _ = locate(x)
            is_whole = layout.is_row_major and layout.nbytes == cell.layout.nbytes
            if not (is_whole and cell.layout.is_row_major and layout.dtype == cell.layout.dtype):
                x = x.clone(memory_format=torch.contiguous_format)
                cell, layout, _ = locate(x)
            flat = row_major((math.prod(shape),), x.dtype)
            call = nodes.call_of(lower, cell.layout, flat, *args, self._members)
            counters.ops += 1
            all_ranks.collectives_issued += 1
            if session.is_capturing and self._fits_any_program(lower):
                result = session.record(call, [cell], user_site())
            else:
                if cell.is_pending or session.is_capturing or _tape_has_collectives():
                    session.cut("a collective is a program of its own")
                result = _launch(call, cell.buffer or Buffer(cell.layout))
            return tensor_over(result, row_major(shape, x.dtype))

    def _fits_any_program(self, lower: nodes.Lowering) -> bool:
        """A program of several groups spans the world, which XLA splits into equal groups."""
        if lower is nodes.permute:
            return self._members.ranks == tuple(range(world.size()))
        return world.size() % self.size == 0

    def connect(self) -> None:
        """XLA gives ranks 30 seconds to find each other in their first collective: meet first."""
        one = row_major((1,), torch.int32)
        call = nodes.call_of(nodes.all_reduce, one, one, "sum", self._members)
        with session.lock, plain_kernels():
            if _tape_has_collectives():
                session.cut("ranks meet in a new group")
            building.program_of_node(call)
            world.meet(self._members.ranks)
            _launch(call, Buffer(one))
            launches.settle()
            faults.raise_unreported()


@functools.cache
def communicator(ranks: tuple[int, ...]) -> Communicator:
    """The first call waits for all of `ranks`, which must include this one, to make theirs.

    There is one for these ranks, as XLA has one queue for them, in which it pairs by order.
    """
    made = Communicator(ranks)
    if made.size > 1:
        made.connect()
    return made


def _check_reduction(x: Tensor, reduction: str) -> None:
    if reduction not in nodes.REDUCTIONS:
        raise ValueError(f"the reduction must be one of {nodes.REDUCTIONS}, not {reduction!r}")
    is_bitwise = reduction in ("and", "or", "xor")
    if (
        (is_bitwise and (x.is_floating_point() or x.is_complex()))
        or (reduction in ("min", "max") and x.is_complex())
        or (reduction == "avg" and x.dtype == torch.bool)
    ):
        raise RuntimeError(f"Cannot use the reduction {reduction!r} with {x.dtype}")


def _tape_has_collectives() -> bool:
    """They stay there if a capture ends in an exception."""
    return any(map(members_of, session.checking_calls()))


def _launch(call: Call, operand: Buffer) -> Cell:
    """It runs even on a failed operand, so that the ranks stay in step."""
    layout = call.outputs[0]
    assert layout is not None
    program = building.program_of_node(call)
    launches.make_room(program)
    with jax.enable_x64(True):
        try:
            [result] = launches.launch(program, [operand], [(), ()], [layout], {})
        except jax.errors.JaxRuntimeError as error:
            faults.fault_from(error, call.op, user_site()).throw()
    counters.executions += 1
    return Cell(layout, None, result)


def check_dense(x: Tensor) -> None:
    if x.layout != torch.strided:
        raise NotImplementedError(f"weft's collectives take dense tensors, not {x.layout}")


def checked_rank(rank: int, size: int) -> int:
    if not 0 <= rank < size:
        raise ValueError(f"there is no rank {rank} in a group of {size}")
    return rank
