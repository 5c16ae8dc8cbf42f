"""The device's random state: a seed, and a count of the numbers drawn."""

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_weft.internals.torch_names import plain_kernels
from torch_weft.lowerings.ops.random import GAMMA, as_signed, mix

_STATE_FORMAT = struct.Struct("<QQ")  # the seed and the offset, as in CUDA's state


@dataclass
class Stream:
    seed: int
    offset: int = 0

    def advance(self, count: int) -> int:
        position = as_signed(mix(self.seed) + self.offset * GAMMA)
        self.offset = (self.offset + count) % (1 << 64)
        return position


default_stream = Stream(torch.initial_seed())


def source(args: Sequence[Any], kwargs: Mapping[str, Any], count: int) -> Callable[[], int]:
    """A function that reserves `count` numbers for a call with these arguments, and says where."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Generator):
            return functools.partial(_position_from, value)
    return functools.partial(default_stream.advance, count)


def _position_from(generator: torch.Generator) -> int:
    """A generator of the user's keeps its own state: it picks a place in the stream."""
    with plain_kernels():
        position = torch.empty((), dtype=torch.int64, device=generator.device)
        return int(position.random_(-(1 << 63), None, generator=generator))


def manual_seed(seed: int) -> None:
    default_stream.seed, default_stream.offset = int(seed) % (1 << 64), 0


def get_state() -> torch.Tensor:
    state = _STATE_FORMAT.pack(default_stream.seed, default_stream.offset)
    return torch.tensor(list(state), dtype=torch.uint8, device="cpu")


def set_state(state: torch.Tensor) -> None:
    if not isinstance(state, torch.Tensor) or state.dtype != torch.uint8:
        raise TypeError("the RNG state must be a torch.ByteTensor")
    if state.shape != (_STATE_FORMAT.size,):
        raise RuntimeError(f"the RNG state has {_STATE_FORMAT.size} bytes, not {state.numel()}")
    default_stream.seed, default_stream.offset = _STATE_FORMAT.unpack(bytes(state.tolist()))
