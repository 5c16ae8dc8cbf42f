"""Replays the decoding step of transformers' `generate()`, with a static cache or the default."""

import functools
import os
import types
from collections.abc import Callable
from typing import Any

import torch

from torch_weft.dispatch.tensors import DEVICE
from torch_weft.patches import registry
from torch_weft.patches.registry import Original
from torch_weft.replay import growing_cache
from torch_weft.replay.compiled import CompiledFunction
from torch_weft.runtime.options import options
from torch_weft.types import Kwargs

_MIXIN = "transformers.generation.utils.GenerationMixin"
_ON_IMPORT = "import transformers.generation.utils"
_TOKENIZER_THREADS = "TOKENIZERS_PARALLELISM"  # it sets this to 0, since Inductor forks
_CACHE = "the cache"  # stands for it in arguments and results


class _OnCuda:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self.device = model, torch.device("cuda")

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)


@registry.wrap(
    f"{_MIXIN}._valid_auto_compile_criteria",
    "It compiles the decoding step only on the devices that it lists, and with a static cache.",
    when=_ON_IMPORT,
    if_present=True,
)
def _as_on_cuda(original: Original, model: Any, inputs: Kwargs, config: object) -> object:
    if model.device != DEVICE:
        return original(model, inputs, config)
    if options.mode == "auto" and growing_cache.suits(model):
        static = types.SimpleNamespace(is_compileable=True)
        inputs = {name: static if growing_cache.is_plain(x) else x for name, x in inputs.items()}
    before = os.environ.get(_TOKENIZER_THREADS)
    verdict = original(_OnCuda(model), inputs, config)
    os.environ.pop(_TOKENIZER_THREADS, None)
    os.environ.update({} if before is None else {_TOKENIZER_THREADS: before})
    return verdict


@registry.wrap(
    f"{_MIXIN}._prepare_static_cache",
    "The length is rounded up to a power of two, or each longer prompt would compile again.",
    when=_ON_IMPORT,
    if_present=True,
)
def _in_few_lengths(original: Original, model: Any, /, *args: object, **named: Any) -> object:
    if model.device == DEVICE and "max_cache_len" in named:
        named["max_cache_len"] = growing_cache.rounded_length(int(named["max_cache_len"]))
    return original(model, *args, **named)


@registry.wrap(
    "transformers.modeling_utils.PreTrainedModel.get_compiled_call",
    "The decoding step goes to `torch_weft.compile`, which starts far sooner than Dynamo.",
    when="import transformers.modeling_utils",
    if_present=True,
)
def _replayed_call(original: Original, model: Any, /, *args: object, **named: object) -> object:
    if model.device != DEVICE:
        return original(model, *args, **named)
    if vars(model).get("_weft_decoder") is None:
        model._weft_decoder = _Decoder(_decode, is_implicit=True)
    return functools.partial(_call_with_parts, model._weft_decoder, model)


class _Decoder(CompiledFunction):
    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A saved or copied model has no trace of it."""
        return type(None), ()


def _call_with_parts(decode: Callable[..., Any], model: torch.nn.Module, **inputs: Any) -> object:
    """Each `generate()` makes a new cache, so a replay is given its contents and not the object."""
    from transformers.cache_utils import Cache, StaticCache, StaticLayer

    def step(layers: list[Any], inputs: Kwargs) -> object:
        parts = StaticCache, _settings(cache), StaticLayer, list(map(vars, layers))
        outputs, settings = decode(model, *parts, _exchanged(inputs, cache, _CACHE))
        vars(cache).update(settings)
        return _exchanged(outputs, _CACHE, cache)

    cache: Any = next((value for value in inputs.values() if isinstance(value, Cache)), None)
    if growing_cache.is_plain(cache) and growing_cache.fits(cache, inputs):
        return growing_cache.decode(cache, inputs, step)
    # Other layers count in Python, or replace their tensors, as offloading does.
    is_static = type(cache) is StaticCache and not cache.offloading
    if is_static and all(type(x) is StaticLayer and x.is_initialized for x in cache.layers):
        return step(cache.layers, inputs)
    return model(**inputs)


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
