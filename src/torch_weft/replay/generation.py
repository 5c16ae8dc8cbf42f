"""Replays the decoding step of transformers' `generate()`, where it would compile it on CUDA."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_weft.dispatch.tensors import DEVICE
from torch_weft.patches import registry
from torch_weft.patches.registry import Original
from torch_weft.replay.compiled import CompiledFunction
from torch_weft.types import Kwargs

_MIXIN = "transformers.generation.utils.GenerationMixin"
_ON_IMPORT = "import transformers.generation.utils"
_SHORTEST_CACHE = 128
_CACHE = "the cache"  # stands for it in arguments and results


class _OnCuda:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self.device = model, torch.device("cuda")

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)


@registry.wrap(
    f"{_MIXIN}._valid_auto_compile_criteria",
    "With a static cache it compiles the decoding step, but only on the devices that it lists.",
    when=_ON_IMPORT,
    if_present=True,
)
def _as_on_cuda(original: Original, model: Any, /, *args: object, **options: object) -> object:
    return original(_OnCuda(model) if model.device == DEVICE else model, *args, **options)


@registry.wrap(
    f"{_MIXIN}._prepare_static_cache",
    "The length is rounded up to a power of two, or each longer prompt would compile again.",
    when=_ON_IMPORT,
    if_present=True,
)
def _in_few_lengths(original: Original, model: Any, /, *args: object, **options: Any) -> object:
    if model.device == DEVICE and "max_cache_len" in options:
        rounded = 1 << (int(options["max_cache_len"]) - 1).bit_length()
        options["max_cache_len"] = max(rounded, _SHORTEST_CACHE)
    return original(model, *args, **options)


@registry.wrap(
    "transformers.modeling_utils.PreTrainedModel.get_compiled_call",
    "The decoding step goes to `torch_weft.compile`, which starts far sooner than Dynamo.",
    when="import transformers.modeling_utils",
    if_present=True,
)
def _replayed_call(original: Original, model: Any, /, *args: object, **options: object) -> object:
    if model.device != DEVICE:
        return original(model, *args, **options)
    if vars(model).get("_weft_decoder") is None:
        model._weft_decoder = _Decoder(_decode, is_implicit=True)
    return functools.partial(_call_with_parts, model._weft_decoder, model)


class _Decoder(CompiledFunction):
    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A saved or copied model has no trace of it."""
        return type(None), ()


def _call_with_parts(decode: Callable[..., Any], model: torch.nn.Module, **inputs: Any) -> object:
    """Each `generate()` makes a new cache, so a replay is given its contents and not the object."""
    from transformers.cache_utils import StaticCache, StaticLayer

    cache = next((value for value in inputs.values() if type(value) is StaticCache), None)
    # Other layers count in Python, or replace their tensors.
    if cache is None or not all(type(x) is StaticLayer and x.is_initialized for x in cache.layers):
        return model(**inputs)
    parts = StaticCache, _settings(cache), StaticLayer, list(map(vars, cache.layers))
    outputs, settings = decode(model, *parts, _exchanged(inputs, cache, _CACHE))
    vars(cache).update(settings)
    return _exchanged(outputs, _CACHE, cache)


def _decode(
    model: torch.nn.Module,
    kind: type,
    settings: Kwargs,
    layer_kind: type,
    layers: list[Kwargs],
    inputs: Kwargs,
) -> tuple[object, Kwargs]:
    cache = _instance(kind, {**settings, "layers": [_instance(layer_kind, x) for x in layers]})
    outputs = model(**_exchanged(dict(inputs), _CACHE, cache))
    return _exchanged(outputs, cache, _CACHE), _settings(cache)


def _settings(cache: object) -> Kwargs:
    return {name: value for name, value in vars(cache).items() if name != "layers"}


def _exchanged(fields: Any, old: object, new: object) -> Any:
    for name in [name for name, value in fields.items() if value is old]:
        fields[name] = new
    return fields


def _instance(kind: type, attributes: Kwargs) -> object:
    made: object = object.__new__(kind)
    vars(made).update(attributes)
    return made
