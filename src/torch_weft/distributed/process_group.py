"""The "weft" backend of `torch.distributed`. It takes weft tensors and CPU tensors.

As on CUDA, a collective's result can be used at once: what reads it runs after it.
"""

import functools
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from torch_weft.dispatch.tensors import DEVICE_TYPE
from torch_weft.distributed import messages, world
from torch_weft.distributed.communicator import checked_rank, communicator
from torch_weft.internals.distributed_names import work_from_future
from torch_weft.internals.torch_names import plain_kernels
from torch_weft.patches import ddp, registry
from torch_weft.runtime.backend import backend
from torch_weft.runtime.session import session

Tensor = torch.Tensor
Tensors = Sequence[Tensor]
REDUCTION_NAMES = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "avg",
    ReduceOp.PRODUCT: "product",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "and",
    ReduceOp.BOR: "or",
    ReduceOp.BXOR: "xor",
}


class _Rooted(Protocol):
    """The options of a collective in which one rank has a part of its own."""

    rootRank: int


def register() -> None:
    ddp.install()
    registry.apply(__name__)


@registry.change(
    "torch.distributed.Backend: its backends", 'It gets "weft", whose collectives are XLA\'s.'
)
def _add_backend() -> None:
    dist.Backend.register_backend(
        DEVICE_TYPE, _create, extended_api=True, devices=[DEVICE_TYPE, "cpu"]
    )


def _create(settings: Any, _: object) -> "ProcessGroup":
    everyone = tuple(range(dist.get_world_size() if dist.is_initialized() else settings.group_size))
    ranks = tuple(settings.global_ranks_in_group) or everyone
    if len(ranks) == len(everyone) > 1:
        rank = ranks[settings.group_rank]
        with world.joining(settings.store, rank, len(ranks), settings.timeout):
            communicator(everyone)
    elif len(ranks) > 1 and backend().rank is None:
        raise ValueError('the first process group with the "weft" backend must have every rank')
    return ProcessGroup(settings.store, ranks, settings.group_rank)


def _collective(method: Callable[..., Tensors]) -> Callable[..., dist.Work]:
    """`method` writes its results in place, and returns them."""

    @functools.wraps(method)
    def run(*args: object, **kwargs: object) -> dist.Work:
        with session.lock, plain_kernels():
            messages.flush()
            results = list(method(*args, **kwargs))
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(results)
        return work_from_future(future)

    return run


class ProcessGroup(dist.ProcessGroup):
    supports_splitting = supports_coalescing = False

    def __init__(self, store: dist.Store, ranks: tuple[int, ...], rank: int) -> None:
        super().__init__(rank, len(ranks))  # type: ignore[call-arg]
        self._store, self._ranks, self._peers = store, ranks, communicator(ranks)
        self._name = self._description = ""

    # C++ keeps these on the group's backends, and a group in Python has none.
    def getBackendName(self) -> str:
        return DEVICE_TYPE

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def get_group_store(self) -> dist.Store:
        return self._store

    def shutdown(self) -> None:
        messages.flush()

    @_collective
    def allreduce(self, tensors: Tensors | Tensor, opts: object = None) -> Tensors:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        return [x.copy_(self._peers.all_reduce(*_reduction(x, opts))) for x in tensors]

    allreduce_coalesced = allreduce

    @_collective
    def reduce(self, tensors: Tensors, opts: _Rooted) -> Tensors:
        is_root = checked_rank(opts.rootRank, self.size()) == self.rank()
        totals = [self._peers.all_reduce(*_reduction(x, opts)) for x in tensors]
        return _write(tensors, totals) if is_root else tensors

    @_collective
    def broadcast(self, tensors: Tensors, opts: _Rooted | None = None) -> Tensors:
        root = checked_rank(opts.rootRank if opts else 0, self.size())
        copies = [self._peers.broadcast(x, root) for x in tensors]
        return tensors if root == self.rank() else _write(tensors, copies)

    @_collective
    def allgather(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: object = None
    ) -> Tensors:
        [row], [x] = outputs, inputs
        self._check_row(row, x)
        return _write_rows(row, self._peers.all_gather(_padded(x, _widest(row))))

    @_collective
    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: object = None
    ) -> Tensors:
        for x, *row in zip(inputs, *outputs, strict=True):
            self.allgather([row], [x])
        return [output for row in outputs for output in row]

    @_collective
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: object = None
    ) -> Tensors:
        for output, x in zip(outputs, inputs, strict=True):
            self._check_whole(output, x)
        return _write(outputs, [self._peers.all_gather(x) for x in inputs])

    def all_gather_single(self, output: Tensor, x: Tensor, opts: object = None) -> dist.Work:
        return self.all_gather_single_coalesced([output], [x], opts)

    @_collective
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: _Rooted) -> Tensors:
        if checked_rank(opts.rootRank, self.size()) != self.rank():
            self._peers.all_gather(inputs[0])
            return []
        self._check_row(outputs[0], inputs[0])
        return _write(outputs[0], self._peers.all_gather(inputs[0]).unbind())

    @_collective
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: _Rooted) -> Tensors:
        [output], root = outputs, checked_rank(opts.rootRank, self.size())
        if root == self.rank():
            self._check_row(inputs[0], output)
            rows = torch.stack([x.reshape(-1) for x in inputs[0]])
        else:
            rows = output.new_zeros(self.size(), output.numel())
        return _write(outputs, [self._peers.all_to_all(rows)[root]])

    @_collective
    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: object = None
    ) -> Tensors:
        [output], [row] = outputs, inputs
        self._check_row(row, output)
        rows = torch.stack([_padded(x, _widest(row)) for x in row])
        return _write_rows(outputs, self._peers.reduce_scatter(*_reduction(rows, opts))[None])

    @_collective
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: object = None
    ) -> Tensors:
        for output, x in zip(outputs, inputs, strict=True):
            self._check_whole(x, output)
        return _write(outputs, [self._peers.reduce_scatter(*_reduction(x, opts)) for x in inputs])

    def reduce_scatter_single(self, output: Tensor, x: Tensor, opts: object = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [x], opts)

    @_collective
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: object = None) -> Tensors:
        """XLA exchanges equal pieces, so the ranks first tell each other their sizes."""
        self._check_row(inputs, outputs[self.rank()] if len(outputs) == self.size() else inputs[0])
        self._check_row(outputs, inputs[self.rank()])
        sizes = self._peers.all_gather(torch.tensor([x.numel() for x in inputs])).cpu()
        rows = torch.stack([_padded(x, int(sizes.max())) for x in inputs])
        received = self._peers.all_to_all(rows)
        sent, expected = sizes[:, self.rank()].tolist(), [output.numel() for output in outputs]
        if sent != expected:
            raise ValueError(f"the ranks sent {sent} elements to tensors of {expected}")
        return _write_rows(outputs, received)

    @_collective
    def all_to_all_single(
        self,
        output: Tensor,
        x: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: object = None,
    ) -> Tensors:
        outputs, inputs = self._split(output, output_splits), self._split(x, input_splits)
        if output_splits or input_splits:
            self.alltoall(outputs, inputs)
            return [output]
        self._check_row(outputs, inputs[0])
        return _write([output], [self._peers.all_to_all(x)])

    @_collective
    def barrier(self, opts: object = None) -> Tensors:
        session.synchronize()
        self._peers.all_reduce(torch.zeros(1, dtype=torch.int32), "sum")
        session.synchronize()
        return []

    def send(self, tensors: Tensors, target: int, tag: int) -> dist.Work:
        return self._post(self.rank(), target, tag, *tensors)

    def recv(self, tensors: Tensors, source: int, tag: int) -> dist.Work:
        return self._post(source, self.rank(), tag, *tensors)

    def recv_anysource(self, tensors: Tensors, tag: int) -> dist.Work:
        raise NotImplementedError("XLA's collectives need to know the source: give recv() a src")

    # Their names before PyTorch 2.13.
    _allgather_base: Any = all_gather_single
    _reduce_scatter_base: Any = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _post(self, source: int, target: int, tag: int, tensor: Tensor) -> dist.Work:
        source, target = (self._ranks[checked_rank(end, self.size())] for end in (source, target))
        return messages.post(source, target, (zlib.crc32(self._name.encode()), tag), tensor)

    def _check_row(self, row: Tensors, own: Tensor) -> None:
        """`row` has a tensor per rank, and this rank's is like `own`."""
        if len(row) != self.size():
            raise ValueError(f"expected a tensor for each of {self.size()} ranks, got {len(row)}")
        if row[self.rank()].numel() != own.numel():
            shapes = f"{list(row[self.rank()].shape)} and {list(own.shape)}"
            raise ValueError(f"this rank's input and output differ in size: {shapes}")
        _check_dtypes(own, *row)

    def _check_whole(self, whole: Tensor, part: Tensor) -> None:
        if whole.numel() != self.size() * part.numel():
            raise ValueError(
                f"a tensor of {list(whole.shape)} is not {self.size()} of {list(part.shape)}"
            )
        _check_dtypes(whole, part)

    def _split(self, x: Tensor, sizes: list[int]) -> Tensors:
        if not sizes and len(x) % self.size():
            raise ValueError(f"{len(x)} rows cannot be split equally among {self.size()} ranks")
        return x.split(sizes or [len(x) // self.size()] * self.size())


def _check_dtypes(*tensors: Tensor) -> None:
    if len(dtypes := {str(x.dtype) for x in tensors}) > 1:
        raise ValueError(f"a collective's tensors must have one dtype, not {sorted(dtypes)}")


def _reduction(x: Tensor, opts: object) -> tuple[Tensor, str]:
    """What to reduce, and how. `opts` may also be the reduction itself."""
    op: Any = getattr(opts, "reduceOp", ReduceOp.SUM if opts is None else opts)
    if op == ReduceOp.PREMUL_SUM:
        _, factor = op.__getstate__()
        return x * factor, "sum"
    return x, REDUCTION_NAMES[getattr(op, "op", op)]


def _widest(row: Tensors) -> int:
    return max(x.numel() for x in row)


def _padded(x: Tensor, count: int) -> Tensor:
    x = x.reshape(-1)
    return x if len(x) == count else torch.cat([x, x.new_zeros(count - len(x))])


def _write(outputs: Tensors, values: Tensors) -> Tensors:
    return [out.copy_(x.view(out.shape)) for out, x in zip(outputs, values, strict=True)]


def _write_rows(outputs: Tensors, rows: Tensor) -> Tensors:
    """Each output takes the start of its row."""
    pairs = zip(outputs, rows, strict=True)
    return _write(outputs, [row[: math.prod(output.shape)] for output, row in pairs])
