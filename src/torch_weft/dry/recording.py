"""Records a step as `compile` would once it is steady, and computes nothing."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from torch_weft.compiler.ir import Constants
from torch_weft.diagnostics import events
from torch_weft.diagnostics.metrics import counters
from torch_weft.dispatch.tensors import tensor_over
from torch_weft.dry.state import preserved
from torch_weft.graph.layout import layout_of, row_major
from torch_weft.graph.nodes import Graph
from torch_weft.graph.tape import Cell, Segment
from torch_weft.internals.storages import swap_implementations
from torch_weft.internals.torch_names import plain_kernels
from torch_weft.patches import precision
from torch_weft.platforms import PLATFORMS, Platform
from torch_weft.runtime.buffers import Buffer
from torch_weft.scheduling.scalars import ScalarHistory
from torch_weft.scheduling.session import session
from torch_weft.types import Args, Kwargs

# The first call makes the optimizer's state; two more show which numbers change.
_CALLS = 3
_MOST_READS = 10_000


class Flags(NamedTuple):
    """The precision that held up to a slot. A real step would be cut there, if it then changed."""

    end: int
    fast_float32: dict[Platform, tuple[bool, bool]]


class Recorded(NamedTuple):
    graph: Graph
    constants: Constants
    host_reads: tuple[str, ...]  # the user's lines
    fallbacks: dict[str, int]
    flags: Sequence[Flags]


def record(step: Callable[..., object], args: Args, kwargs: Kwargs) -> Recorded:
    with session.lock:
        if session.is_capturing:
            raise RuntimeError("dry_run cannot be called while another recording is being made")
        session.synchronize()
        with preserved(step, args, kwargs) as tensors, _on_device(tensors):
            graph = history = None
            for _ in range(_CALLS):
                counters.fallbacks.clear()
                segment, reads, flags = _record_once(lambda: step(*args, **kwargs))
                if history is None or graph != segment.graph:
                    graph, history = segment.graph, ScalarHistory(segment.graph, segment.scalars)
                history.vary(history.changed_in(segment.scalars))
            assert history is not None
            fallbacks = dict(counters.fallbacks)
            return Recorded(segment.graph, history.constants(), reads, fallbacks, flags)


def _record_once(call: Callable[[], object]) -> tuple[Segment, tuple[str, ...], list[Flags]]:
    flags: list[Flags] = []
    reads: list[str] = []
    alive: list[object] = []

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        reads.append(events.user_site())
        if len(reads) > _MOST_READS:
            raise RuntimeError(
                f"{reads[-1]} keeps reading the device, and a dry run answers with zeros. "
                "Give dry_run the body of that loop."
            )
        alive.append(tensor)
        with plain_kernels():
            return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)

    def never_cut(reason: str) -> None:
        pass

    def note_flags() -> None:
        flags.append(Flags(len(tape.nodes), {p: p.fast_float32() for p in PLATFORMS.values()}))

    tape = session.begin_capture(never_cut, will_run=False, stand_in=stand_in)
    precision.listeners.append(note_flags)
    try:
        alive.append(call())
        segment = tape.segment()
        segment.store([Buffer(cell.layout) for cell in segment.targets])
        return segment, tuple(reads), flags
    finally:
        precision.listeners.remove(note_flags)
        session.end_capture(never_cut)
        session.abandon_tape()


@contextlib.contextmanager
def _on_device(tensors: list[torch.Tensor]) -> Iterator[None]:
    """Meta tensors become weft tensors with no memory behind them."""
    cells: dict[torch.UntypedStorage, torch.Tensor] = {}
    with contextlib.ExitStack() as undo:
        for tensor in [tensor for tensor in tensors if tensor.is_meta and tensor.is_leaf]:
            layout, storage = layout_of(tensor), tensor.untyped_storage()
            if storage not in cells:
                count = storage.nbytes() // layout.dtype.itemsize
                is_whole = layout.is_dense and layout.numel == count
                whole = layout if is_whole else row_major((count,), layout.dtype)
                cells[storage] = tensor_over(Cell(whole, None, Buffer(whole)), whole)
            offset = int(tensor.storage_offset())
            twin = cells[storage].detach().as_strided(layout.shape, layout.strides, offset).detach()
            swap_implementations(tensor, twin.requires_grad_(tensor.requires_grad))
            undo.callback(swap_implementations, tensor, twin)
        yield
