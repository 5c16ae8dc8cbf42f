"""What stands in for a layer of a cache in a replayed step.

Its tensors keep their shapes from step to step, and its `length` is a tensor.
"""

import functools
from typing import Any

import torch

from torch_weft.integrations.padding import Store
from torch_weft.replay.nests import Unreplayable, is_device_tensor

Pair = tuple[torch.Tensor, torch.Tensor]


class StandIn:
    """It is mixed into the layer's own class, which may also hold recurrent states."""

    is_compileable = True  # or transformers leaves out the mask of a single query
    keys: torch.Tensor
    values: torch.Tensor
    length: torch.Tensor

    def get_seq_length(self) -> torch.Tensor:
        return self.length.clone()

    def get_mask_sizes(self, query_length: int) -> tuple[int, torch.Tensor | int]:
        """The number of keys, and the position of the first."""
        return self.keys.shape[2], 0

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object) -> Pair:
        seen = self._store(keys, values)
        self.length = self.length + 1
        return seen

    def _store(self, keys: torch.Tensor, values: torch.Tensor) -> Pair:
        position = self.length.view(1)
        return self.keys.index_copy_(2, position, keys), self.values.index_copy_(
            2, position, values
        )


class Growing(StandIn):
    """A default layer, or one whose window is not yet full. Its tensors are padded."""


class Sliding(StandIn):
    """A default layer whose window is full. It holds all of that but the new token."""

    def get_mask_sizes(self, query_length: int) -> tuple[int, torch.Tensor]:
        return self.keys.shape[2] + query_length, self.length - self.keys.shape[2]

    def _store(self, keys: torch.Tensor, values: torch.Tensor) -> Pair:
        keys, values = torch.cat([self.keys, keys], 2), torch.cat([self.values, values], 2)
        self.keys, self.values = keys[:, :, 1:], values[:, :, 1:]
        return keys, values


class Filling(StandIn):
    """A static layer whose window is not yet full."""

    cumulative_length: torch.Tensor

    def _store(self, keys: torch.Tensor, values: torch.Tensor) -> Pair:
        self.cumulative_length.add_(1)
        return super()._store(keys, values)


class Rolling(StandIn):
    """A static layer whose window is full."""

    def get_mask_sizes(self, query_length: int) -> tuple[int, torch.Tensor]:
        return self.keys.shape[2], self.length - (self.keys.shape[2] - 1)

    def _store(self, keys: torch.Tensor, values: torch.Tensor) -> Pair:
        for old, new in ((self.keys, keys), (self.values, values)):
            old.copy_(torch.cat([old[:, :, 1:], new], 2))
        return self.keys, self.values


@functools.cache
def mixed(stand_in: type, kind: type) -> type:
    # With a `_layer_type`, transformers would make its caches of this class from now on.
    return type(kind.__name__, (stand_in, kind), {"_layer_type": None})


def has_keys(layer: object) -> bool:
    return getattr(layer, "keys", None) is not None


def is_static(layer: object) -> bool:
    return hasattr(layer, "max_cache_len")


def counter_of(layer: object) -> str | None:
    """The attribute in which a layer with a window counts its tokens."""
    if not getattr(layer, "is_sliding", False):
        return None
    return "cumulative_length_int" if is_static(layer) else "cumulative_length"


def length_of(layer: Any) -> int:
    counter = counter_of(layer)
    return getattr(layer, counter) if counter else layer.keys.shape[2]


def stand_in_for(layer: Any) -> type[StandIn] | None:
    """Of a layer that has keys. None if it needs none."""
    kind: type = type(layer)
    counter = counter_of(layer)
    is_known = _keeps_plain_keys(kind) and (counter is None or hasattr(layer, counter))
    if not is_known or getattr(layer, "record_past", False):
        raise Unreplayable(f"its cache has a {kind.__name__}")
    if not all(is_device_tensor(x) and x.ndim == 4 for x in (layer.keys, layer.values)):
        raise Unreplayable("its cache is not on the device, or not laid out by heads")
    if counter and hasattr(layer, "compressed_states"):
        raise Unreplayable("its cache keeps summaries of what has left a window")
    if not counter:
        return None if is_static(layer) else Growing
    if is_static(layer):
        return Rolling if length_of(layer) >= layer.max_cache_len else Filling
    return Sliding if layer.keys.shape[2] == layer.sliding_window - 1 else Growing


def stores_of(layer: Any) -> list[Store]:
    """Its keys and values, and what a default layer keeps of each group of tokens."""
    stores = [Store(vars(layer), name, 2) for name in ("keys", "values")]
    for name in () if is_static(layer) else getattr(layer, "compressed_states", ()):
        tail = layer.compression_tails.get(name)
        stores.append(Store(layer.compressed_states, name, 1, 1 if tail is None else tail.shape[1]))
    return stores


@functools.cache
def _keeps_plain_keys(kind: type) -> bool:
    """Any other `update` may do what one trial does not show, such as quantize now and then."""
    from transformers import cache_utils

    plain = "DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer"
    owner = next((base for base in kind.__mro__ if "update" in vars(base)), object)
    return kind.__module__ == cache_utils.__name__ and owner.__name__ in plain
