"""Reorders the rows of a cache between the steps of a beam search."""

from typing import Any

import torch

from torch_weft.integrations.cache_parts import halves, layers_of
from torch_weft.integrations.padded_layers import has_keys
from torch_weft.integrations.padding import Padding
from torch_weft.internals.capture_names import version_of
from torch_weft.replay.places import are_identical

_STOCK = "transformers.cache_utils"


class Beams:
    """Of one search, which moves a row only among the `count` beams of its own text."""

    def __init__(self, count: int, padding: Padding) -> None:
        self._count, self._padding = count, padding
        self._alike: list[torch.Tensor] | None = None  # the encoder's keys, if equal in all beams
        self._versions: list[int] = []

    def reorder(self, cache: Any, order: torch.Tensor) -> object:
        if not hasattr(cache, "reorder_cache"):
            raise ValueError(f"Beam search cannot reorder a cache that is a {type(cache).__name__}")
        own, cross = halves(cache)
        parts = (cache, own, *layers_of(own), *layers_of(cross))
        if any(part.reorder_cache.__module__ != _STOCK for part in parts):
            cache.reorder_cache(order)
            return cache
        with self._padding.exposed():
            (own if cross is not None and self._are_alike(cross) else cache).reorder_cache(order)
        return cache

    def _are_alike(self, cache: object) -> bool:
        tensors = [x for y in filter(has_keys, layers_of(cache)) for x in (y.keys, y.values)]
        versions = list(map(version_of, tensors))
        if self._alike is None:
            groups = (x.unflatten(0, (-1, self._count)) for x in tensors)
            are_alike = all(torch.equal(x[:, 1:], x[:, :-1]) for x in groups)
            self._alike, self._versions = tensors * are_alike, versions
        return are_identical(self._alike, tensors) and versions == self._versions
