"""The padded tensors of one decoding loop.

Between replayed steps, keys and values lie at the start of longer buffers, and the cache holds
views of their true length.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F

from torch_weft.internals.capture_names import version_of

# Padding is zeros. In a trial its values are this, so that the least attention to it shows.
POISON = 1000.0
# A step reads the weights. Room that adds this little to that is worth fewer programs.
_SHARE_OF_WEIGHTS, _LEAST_ROOM, _MOST_FREE_ROOM = 1 / 32, 64, 512


class Store(NamedTuple):
    """The place in a cache of a tensor that grows along `axis`."""

    holder: dict[str, torch.Tensor]
    name: str
    axis: int
    tokens_per_entry: int = 1

    @property
    def tensor(self) -> torch.Tensor:
        return self.holder[self.name]

    def entries_for(self, tokens: int) -> int:
        return -(-tokens // self.tokens_per_entry)


class _Backing(NamedTuple):
    store: Store
    buffer: torch.Tensor
    shown: torch.Tensor  # the view of it that the cache was given last


class _Copy(NamedTuple):
    original: torch.Tensor
    version: int
    padded: torch.Tensor


def room_for(length: int, least: int = 128) -> int:
    return max(1 << (length - 1).bit_length(), least)


def lengthened(tensor: torch.Tensor, axis: int, room: int, value: float = 0) -> torch.Tensor:
    margins = (0, 0) * (tensor.ndim - 1 - axis) + (0, room - tensor.shape[axis])
    return F.pad(tensor, margins, value=value).contiguous()


@dataclasses.dataclass
class Padding:
    parameters: Container[str]  # of the model's `forward`
    weight_bytes: int
    is_first_source: Callable[[int], bool]  # whether the encoder's first output had this length
    filler: float = 0.0

    def __post_init__(self) -> None:
        self._least_room = 0
        self._backings: dict[tuple[int, str], _Backing] = {}
        self._copies: dict[object, _Copy] = {}
        self._checked_mask: tuple[torch.Tensor, int, bool] | None = None

    def for_trial(self) -> "Padding":
        other = dataclasses.replace(self, filler=POISON)
        other._least_room = self._least_room
        return other

    # What grows

    def room(self, width: int, stores: list[Store]) -> int:
        if not self._least_room:
            per_token = sum(x.tensor.nbytes / max(x.tensor.shape[x.axis], 1) for x in stores)
            free = min(_SHARE_OF_WEIGHTS * self.weight_bytes / max(per_token, 1), _MOST_FREE_ROOM)
            self._least_room = room_for(int(free) // 2 + 1, _LEAST_ROOM)
        return room_for(width, self._least_room)

    def has_buffer(self, store: Store, room: int) -> bool:
        """Not if the cache is new, has outgrown its buffer, or was cropped."""
        backing = self._backings.get((id(store.holder), store.name))
        if backing is None or backing.shown is not store.tensor:
            return False
        return backing.buffer.shape[store.axis] == store.entries_for(room)

    def buffer(self, store: Store, room: int) -> torch.Tensor:
        if not self.has_buffer(store, room):
            filler = self.filler * (store.name == "values")
            buffer = lengthened(store.tensor, store.axis, store.entries_for(room), filler)
            self._show(store, buffer, store.tensor.shape[store.axis])
        return self._backings[id(store.holder), store.name].buffer

    def show(self, store: Store, tokens: int) -> None:
        buffer = self._backings[id(store.holder), store.name].buffer
        self._show(store, buffer, store.entries_for(tokens))

    def _show(self, store: Store, buffer: torch.Tensor, entries: int) -> None:
        store.holder[store.name] = shown = buffer.narrow(store.axis, 0, entries)
        self._backings[id(store.holder), store.name] = _Backing(store, buffer, shown)

    def _current(self) -> list[_Backing]:
        return [x for x in self._backings.values() if x.store.holder.get(x.store.name) is x.shown]

    def remove(self) -> bool:
        """Give the cache contiguous tensors of its own, as true steps do. False if it had them."""
        current = self._current()
        for store, _, shown in current:
            store.holder[store.name] = shown.clone(memory_format=torch.contiguous_format)
        self._backings.clear()
        return bool(current)

    @contextlib.contextmanager
    def exposed(self) -> Iterator[None]:
        """Around a change of the rows, which the cache then makes to the whole buffers."""
        current = self._current()
        for store, buffer, _ in current:
            store.holder[store.name] = buffer
        try:
            yield
        finally:
            for store, _, shown in current:
                self._show(store, store.tensor, shown.shape[store.axis])

    # What comes from the encoder, and stays the same

    def copy(
        self, key: object, tensor: torch.Tensor, axis: int, room: int, takes_filler: bool
    ) -> torch.Tensor:
        known = self._copies.get(key)
        if known is None or known.original is not tensor or known.version != version_of(tensor):
            padded = lengthened(tensor, axis, room, self.filler * takes_filler)
            known = self._copies[key] = _Copy(tensor, version_of(tensor), padded)
        return known.padded

    def shows_every_row(self, mask: torch.Tensor) -> bool:
        """A row that is all masked may attend to everything alike, and so to the padding."""
        known = self._checked_mask
        if known is None or known[0] is not mask or known[1] != version_of(mask):
            known = self._checked_mask = mask, version_of(mask), bool(mask.any(1).all())
        return known[2]
