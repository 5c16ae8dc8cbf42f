"""Send and receive, as permutations between two ranks.

A transfer occupies both ends until it is done. So `isend` and `irecv` only post it, and the next
wait or collective makes all that are posted, in an order on which every rank agrees.
"""

import atexit
import collections
import dataclasses
import sys
from collections.abc import Hashable
from datetime import timedelta

import torch
import torch.distributed as dist

from torch_weft.dispatch.tensors import DEVICE
from torch_weft.distributed.communicator import communicator
from torch_weft.internals.torch_names import plain_kernels
from torch_weft.runtime.backend import backend, in_bad_fork
from torch_weft.runtime.session import session


@dataclasses.dataclass(eq=False)
class _Message:
    source: int  # in the world, as is the target
    target: int
    label: tuple[int, int]  # the group's number and the user's tag
    tensor: torch.Tensor


_posted: list[_Message] = []
# Messages that arrived while another was awaited, by source and label.
_early: dict[Hashable, collections.deque[torch.Tensor]] = collections.defaultdict(collections.deque)


class Transfer(dist.Work):
    def wait(self, timeout: timedelta | None = None) -> bool:
        flush()
        return True

    def is_completed(self) -> bool:
        return self.wait()


def post(source: int, target: int, label: tuple[int, int], tensor: torch.Tensor) -> Transfer:
    if source == target:
        raise ValueError(f"rank {source} cannot send to itself")
    with session.lock:
        if session.is_capturing:
            session.cut("send and recv cannot be replayed")
        # Registered last, it runs first: rank 0 must send before it waits for the others to exit.
        atexit.unregister(_send_before_exit)
        atexit.register(_send_before_exit)
        _posted.append(_Message(source, target, label, tensor))
    return Transfer()


def flush() -> None:
    if not _posted:
        return
    with session.lock, plain_kernels():
        messages = sorted(_posted, key=lambda message: (message.source, message.target))
        _posted.clear()
        for message in messages:
            (_send if message.source == backend().rank else _receive)(message)


def _carry(message: _Message, tensor: torch.Tensor) -> torch.Tensor:
    ranks = tuple(sorted((message.source, message.target)))
    pair = (ranks.index(message.source), ranks.index(message.target))
    return communicator(ranks).permute(tensor, (pair,))


def _send(message: _Message) -> None:
    data = message.tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    _carry(message, torch.tensor([*message.label, len(data)]))
    _carry(message, data)


def _receive(message: _Message) -> None:
    arrived = _early[message.source, message.label]
    while not arrived:
        *label, nbytes = _carry(message, torch.zeros(3, dtype=torch.int64)).tolist()
        space = torch.empty(nbytes, dtype=torch.uint8, device=DEVICE)
        _early[message.source, tuple(label)].append(_carry(message, space))
    data, tensor = arrived.popleft(), message.tensor
    if not arrived:
        del _early[message.source, message.label]
    if len(data) != tensor.nbytes:
        raise dist.DistBackendError(
            f"rank {message.source} sent {len(data)} bytes to a tensor of {tensor.nbytes}"
        )
    if len(data):
        tensor.copy_(data.view(tensor.dtype).view(tensor.shape))


def _send_before_exit() -> None:
    if not hasattr(sys, "last_value") and not in_bad_fork():
        _posted[:] = [message for message in _posted if message.source == backend().rank]
        flush()
