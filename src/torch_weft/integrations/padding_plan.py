"""Decides which tensors of a decoding step are padded, and how far."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torch_weft.dispatch.tensors import DEVICE
from torch_weft.integrations import padded_layers
from torch_weft.integrations.cache_parts import Shell, halves, layers_of
from torch_weft.integrations.padded_layers import Growing, Rolling, Sliding, has_keys
from torch_weft.integrations.padding import Padding, Store, lengthened, room_for
from torch_weft.internals.torch_names import pytree
from torch_weft.replay.nests import Unreplayable, is_device_tensor, split
from torch_weft.types import Kwargs


class Plan:
    """Raises if the call has no padded form.

    Attention sees `width` of the decoder's keys in the true call, and `room` in the padded one.
    Likewise `source` and `source_room` of the encoder's. What is not padded has zero for both.
    """

    def __init__(self, inputs: Kwargs, cache: Any, padding: Padding) -> None:
        prefix = "decoder_" if "decoder_input_ids" in inputs else ""
        self._tokens = _tokens_of_a_step(inputs.get(prefix + "input_ids"), cache)
        self._padding, (own, cross) = padding, halves(cache)
        self.inputs = {**inputs}  # with the masks that padding needs
        self.length = self.width = self.room = self.source = self.source_room = 0
        self.other_scale: object = None  # the lengths of a source and its mask, if those differ
        self.shells: dict[int, Shell] = {}  # by the layer's id
        self.padders: dict[int, functools.partial[torch.Tensor]] = {}  # by the true tensor's id
        self.stores: list[Store] = []
        self.counters: list[tuple[Any, str]] = []
        is_users = getattr(cache, "_is_user_defined", False)
        self._plan_own(layers_of(own), prefix + "attention_mask", is_users)
        if prefix:
            self._plan_source(list(filter(has_keys, layers_of(cross))))

    def _plan_own(self, layers: list[Any], mask_name: str, is_users: bool) -> None:
        masks = self.inputs.get(mask_name)
        stand_ins = [(x, padded_layers.stand_in_for(x)) for x in layers if has_keys(x)]
        lengths = [padded_layers.length_of(layer) for layer, stand_in in stand_ins if stand_in]
        self.length = next(iter(lengths), 0)
        self.grows = not any(padded_layers.is_static(layer) for layer, _ in stand_ins)
        if self.grows:
            # One of another length is left as it is. It may hold an image's keys.
            stand_ins = [x for x, n in zip(stand_ins, lengths, strict=True) if n == self.length]
            padded = [layer for layer, stand_in in stand_ins if stand_in is Growing]
            width = self.length + 1 if stand_ins else getattr(masks, "shape", (0,))[-1]
            self.width = width if padded or masks is not None else 0
        else:
            padded = [layer for layer, stand_in in stand_ins if stand_in is not Rolling]
            longest = max((layer.keys.shape[2] for layer in padded), default=0)
            self.width = 0 if is_users else longest  # its owner expects its tensors to stay
            padded = [layer for layer in padded if layer.keys.shape[2] == self.width]
        if not padded:
            self._padding.remove()  # a window has filled
        self.stores = [store for layer in padded for store in padded_layers.stores_of(layer)]
        self.room = self.width and self._padding.room(self.width, self.stores)
        if self.grows and masks is None and 0 < len(padded) == len(stand_ins):
            self._supply_mask(mask_name, self.width, self.room)

        for layer in layers:
            # Or transformers would leave out the mask, for a layer that the model does not use.
            unused = {} if has_keys(layer) else {"is_compileable": True}
            self.shells[id(layer)] = Shell(type(layer), vars(layer) | unused)
        for layer, stand_in in stand_ins:
            if stand_in:
                self._stand_in(layer, stand_in)
        for layer in padded:
            self._resize(layer, self.room)
        for store in self.stores:
            self._pad(store.tensor, self._padding.buffer, store, self.room)
        for mask in filter(is_device_tensor, pytree.tree_leaves(masks)):
            if mask.shape[-1:] == (self.width,):
                self._pad(mask, _padded_mask, mask, self.room)

    def _supply_mask(self, name: str, length: int, room: int) -> bool:
        """A model that is given none may make one, for which it needs the length on the host."""
        if name not in self._padding.parameters:
            return False
        mask = torch.zeros(self._tokens.shape[0], room, dtype=torch.long, device="cpu")
        mask[:, :length] = 1
        self.inputs[name] = mask.to(DEVICE)
        return True

    def _stand_in(self, layer: Any, stand_in: type) -> None:
        kind, fields = self.shells[id(layer)]
        self.shells[id(layer)] = Shell(padded_layers.mixed(stand_in, kind), fields)
        if counter := padded_layers.counter_of(layer):
            self.counters.append((layer, counter))
            del fields[counter]
        for tensor in (layer.keys, layer.values) if stand_in is Sliding else ():
            self._pad(tensor, _as_after_sliding, tensor)

    def _plan_source(self, layers: list[Any]) -> None:
        """With no mask of its own length, it is padded only once its length is seen to vary."""
        lengths = {layer.keys.shape[2] for layer in layers if layer.keys.ndim == 4}
        if len(lengths) != 1:
            return
        shape, mask = (self._tokens.shape[0], lengths.pop()), self.inputs.get("attention_mask")
        if getattr(mask, "shape", None) != shape and self._padding.is_first_source(shape[1]):
            return
        room = room_for(shape[1] + 1)  # so that every trial has padding
        if mask is None:
            is_masked = self._supply_mask("attention_mask", shape[1], room)
        else:
            is_plain = is_device_tensor(mask) and mask.ndim == 2
            is_masked = is_plain and self._padding.shows_every_row(mask)
        if not is_masked:
            return
        self.source, self.source_room = shape[1], room
        copy = self._padding.copy
        for layer in layers:
            self.shells[id(layer)] = Shell(type(layer), {**vars(layer)})
            self._resize(layer, room)
            self._pad(layer.keys, copy, (id(layer), "keys"), layer.keys, 2, room, False)
            self._pad(layer.values, copy, (id(layer), "values"), layer.values, 2, room, True)
        others = [x for name, x in self.inputs.items() if not name.startswith("decoder_")]
        split(others, tensors := list[torch.Tensor]())
        for key, tensor in enumerate(tensors):
            if tensor.shape[:2] == shape:
                self._pad(tensor, copy, key, tensor, 1, room, tensor.ndim > 2)
        if mask is not None and mask.shape != shape:  # of sound, which the encoder has shortened
            self.other_scale = self.source, mask.shape[1]
            self._pad(mask, copy, "mask", mask, 1, room_for(mask.shape[1] + 1), False)

    def _resize(self, layer: Any, room: int) -> None:
        if padded_layers.is_static(layer):
            self.shells[id(layer)].fields["max_cache_len"] = room

    def _pad(self, tensor: torch.Tensor, pad: Callable[..., torch.Tensor], *args: object) -> None:
        self.padders[id(tensor)] = functools.partial(pad, *args)


def _tokens_of_a_step(tokens: object, cache: object) -> torch.Tensor:
    if cache is None or not is_device_tensor(tokens) or tokens.shape[1:2] != (1,):
        raise Unreplayable("it keeps no cache, or its step takes several tokens")
    for part in (cache, *halves(cache)):
        if not type(part).__module__.startswith(("transformers.", "builtins")):
            raise Unreplayable(f"its cache is a {type(part).__name__}")
        if getattr(part, "offloading", False):
            raise Unreplayable("its cache is offloaded")
    return tokens


def _padded_mask(mask: torch.Tensor, room: int) -> torch.Tensor:
    is_added = mask.ndim == 4 and mask.is_floating_point()  # to the scores
    return lengthened(mask, mask.ndim - 1, room, torch.finfo(mask.dtype).min if is_added else 0)


def _as_after_sliding(tensor: torch.Tensor) -> torch.Tensor:
    """After a prompt, it is a view of all the prompt's keys."""
    if tensor.storage_offset() == tensor.shape[3]:
        return tensor
    return F.pad(tensor, (0, 0, 1, 0)).contiguous()[:, :, 1:]
