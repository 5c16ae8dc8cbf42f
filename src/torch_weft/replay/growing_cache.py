"""Gives transformers' default KV cache fixed shapes for the length of one decoding step.

Its keys and values are kept at the start of longer, static buffers. The model is shown those, and
`generate()` and its caller go on seeing a cache that grows.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_weft.replay.places import are_identical
from torch_weft.types import Kwargs

# A model's own word that it takes a static cache is not enough: Falcon with ALiBi does not.
FAMILIES = {"cohere", "gemma", "glm4", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral"}
FAMILIES |= {"olmo", "olmo2", "phi", "qwen2", "qwen3", "qwen3_moe", "smollm3", "stablelm"}
_SHORTEST_CACHE = 128


class _Backing(NamedTuple):
    layers: list[Any]  # static ones
    shown: list[torch.Tensor]  # the views of them that the growing cache was given last


_backings = weakref.WeakKeyDictionary[Any, _Backing]()


def rounded_length(length: int) -> int:
    """One of few, so that few programs serve every prompt."""
    return max(1 << (length - 1).bit_length(), _SHORTEST_CACHE)


def is_plain(cache: Any) -> bool:
    from transformers.cache_utils import DynamicCache, DynamicLayer

    is_default = type(cache) is DynamicCache and not cache.offloading
    return is_default and {type(layer) for layer in cache.layers} == {DynamicLayer}


def suits(model: Any) -> bool:
    """Whether it takes a static cache just as a growing one, with nobody to see the difference."""
    package, _, family = type(model).__module__.rpartition(".")[0].rpartition(".")
    is_known = package == "transformers.models" and family in FAMILIES
    return is_known and not any(x._forward_hooks or x._forward_pre_hooks for x in model.modules())


def fits(cache: Any, inputs: Kwargs) -> bool:
    """Whether this is a step of one token, with nothing else that grows or shows the padding."""
    tokens, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    lengths = {layer.get_seq_length() for layer in cache.layers}
    if tokens is None or tokens.shape[1:] != (1,) or len(lengths) > 1 or 0 in lengths:
        return False
    others = [x for x in inputs.values() if isinstance(x, torch.Tensor) and x is not mask]
    return (
        (mask is None or getattr(mask, "shape", None) == (len(tokens), lengths.pop() + 1))
        and all(other.shape[1:] == (1,) for other in others)
        and not inputs.get("output_attentions")
    )


def decode(cache: Any, inputs: Kwargs, step: Callable[[list[Any], Kwargs], object]) -> object:
    """`step` is given static layers to use in place of the cache's own, and inputs to match."""
    length = cache.get_seq_length() + 1
    room, backing = rounded_length(length), _backings.pop(cache, None)
    is_current = backing and are_identical(backing.shown, _tensors_of(cache))
    if backing and is_current and backing.layers[0].max_cache_len == room:
        layers = backing.layers
    else:  # new, full, cropped, or reordered for beams
        layers = [_static_copy(layer, room) for layer in cache.layers]
    if (mask := inputs.get("attention_mask")) is not None:
        inputs = {**inputs, "attention_mask": torch.nn.functional.pad(mask, (0, room - length))}
    outputs = step(layers, inputs)
    for growing, static in zip(cache.layers, layers, strict=True):
        _show(growing, static, length)
    _backings[cache] = _Backing(layers, _tensors_of(cache))
    return outputs


def _tensors_of(cache: Any) -> list[torch.Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def _static_copy(growing: Any, room: int) -> Any:
    from transformers.cache_utils import StaticLayer

    static = StaticLayer(room)
    static.update(growing.keys, growing.values)
    _show(growing, static, growing.get_seq_length())  # or the whole cache would be there twice
    return static


def _show(growing: Any, static: Any, length: int) -> None:
    growing.keys, growing.values = (x.narrow(2, 0, length) for x in (static.keys, static.values))
