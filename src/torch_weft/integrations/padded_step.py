"""A decoding step in a form whose shapes seldom change, so that one program serves many steps."""

from typing import Any, NamedTuple

import torch

from torch_weft.dispatch.tensors import DEVICE, cell_of
from torch_weft.integrations.cache_parts import built, halves, layers_of, opened, slots
from torch_weft.integrations.padded_layers import StandIn
from torch_weft.integrations.padding import Padding
from torch_weft.integrations.padding_plan import Plan
from torch_weft.replay.nests import Unreplayable, is_device_tensor, join, split
from torch_weft.replay.recording import Recording
from torch_weft.types import Kwargs

_CACHE = "the cache"  # stands for it in arguments and results
Rebound = dict[int, torch.Tensor]  # the cache's new tensors, by their places among its tensors


class Parts(NamedTuple):
    cache: object
    inputs: Kwargs


def cache_among(inputs: Kwargs) -> Any:
    from transformers.generation.utils import ALL_CACHE_NAMES

    return next((inputs[name] for name in ALL_CACHE_NAMES if inputs.get(name) is not None), None)


class Step:
    """A call of a model, and the same call with padding. Raises if it has no such form."""

    def __init__(self, inputs: Kwargs, padding: Padding) -> None:
        self.inputs, self.padding, self.cache = inputs, padding, cache_among(inputs)
        self.plan = plan = Plan(inputs, self.cache, padding)
        parts = Parts(opened(self.cache, plan.shells), _exchanged(plan.inputs, self.cache, _CACHE))
        self._tensors: list[torch.Tensor] = []
        self._form = split(parts, self._tensors)
        self._padders = plan.padders
        self.shapes = [None if id(x) in plan.padders else x.shape for x in self._tensors]
        self.signature = plan.room, plan.source_room, self.shapes, self._form

    @property
    def fills_its_room(self) -> bool:
        """A trial of such a step has no padding, and says nothing of shorter ones."""
        return self.plan.grows and 0 < self.plan.width == self.plan.room

    @property
    def may_have_growing_inputs(self) -> bool:
        tensors = filter(is_device_tensor, self.inputs.values())
        return any(x.shape[-1:] != (1,) and id(x) not in self._padders for x in tensors)

    @property
    def is_padded_already(self) -> bool:
        return all(self.padding.has_buffer(store, self.plan.room) for store in self.plan.stores)

    def true_arguments(self) -> object:
        return join(self._form, iter(self._tensors))

    def padded_tensors(self) -> list[torch.Tensor]:
        """The arguments of a replay, which changes the cache through them."""
        tensors = [pad() if (pad := self._padders.get(id(x))) else x for x in self._tensors]
        return [*tensors, torch.tensor(self.plan.length, device="cpu").to(DEVICE)]

    def arguments(self, tensors: list[torch.Tensor]) -> tuple[object, torch.Tensor]:
        """Those of `call_padded`, from what `padded_tensors` gave."""
        return join(self._form, iter(tensors)), tensors[-1]

    def _padders_of_writes(self, recording: Recording) -> set[object]:
        written = (self._tensors[cell] for cell in recording.targets if cell < len(self._tensors))
        padders = map(self._padders.get, map(id, written))
        return {padder and padder.func for padder in padders}

    def keeps_writes(self, recording: Recording) -> bool:
        """Whether a recording of `call_padded` writes to no padded copy that is thrown away."""
        return self._padders_of_writes(recording) <= {None, self.padding.buffer}

    def only_appends(self, recording: Recording) -> bool:
        """Whether it writes to nothing but the buffers, at their new position."""
        graph = recording.graph
        appends = all(
            graph.calls[output].op is torch.ops.aten.index_copy_.default
            and graph.operands[output][0] == old
            for output, old in zip(graph.outputs, graph.donated, strict=False)
        )
        is_to_buffers = self._padders_of_writes(recording) <= {self.padding.buffer}
        return appends and is_to_buffers and self.plan.grows

    def finish(self, tensors: list[torch.Tensor], result: Any) -> object:
        """The model's outputs, from the `result` of `call_padded` on `tensors`."""
        outputs, rebound = result
        places = list(slots(self.cache)) if rebound else []
        for index, tensor in rebound.items():
            places[index][0][places[index][1]] = tensor
        for store in self.plan.stores if self.plan.grows else ():
            self.padding.show(store, self.plan.width)
        for layer, counter in self.plan.counters:
            setattr(layer, counter, getattr(layer, counter) + 1)
        # A model may hand on its inputs, such as the encoder's outputs.
        true = dict(zip(map(id, tensors), self._tensors, strict=False))
        form = split(outputs, made := list[torch.Tensor]())
        outputs = join(form, (true.get(id(tensor), tensor) for tensor in made))
        return _exchanged(outputs, _CACHE, self.cache)

    def for_trial(self) -> "Step":
        """The same step on copies, with poison in the padding."""
        form = split([opened(self.cache, {}), self.inputs], tensors := list[torch.Tensor]())
        copies = {id(x): x if id(x) in self._padders else _copy(x) for x in tensors}
        copied: Any = join(form, (copies[id(x)] for x in tensors))
        cache, inputs = copied
        names = (name for name, value in self.inputs.items() if value is self.cache)
        return Step(inputs | dict.fromkeys(names, built(cache)), self.padding.for_trial())


def call_plain(model: torch.nn.Module, step: Step, _: Parts) -> object:
    """The last argument tells a recorder which tensors and values are inputs."""
    return model(**step.inputs), [holder[key] for holder, key in slots(step.cache)]


def call_padded(model: torch.nn.Module, parts: Parts, length: torch.Tensor) -> object:
    cache = built(parts.cache)
    stand_ins = [layer for layer in layers_of(halves(cache)[0]) if isinstance(layer, StandIn)]
    for layer in stand_ins:
        layer.length = length
    outputs = model(**_exchanged({**parts.inputs}, _CACHE, cache))
    for layer in stand_ins:
        del layer.length
    return _exchanged(outputs, cache, _CACHE), _rebound(parts.cache, opened(cache, {}))


def _rebound(before: object, after: object) -> Rebound:
    old, new = list[torch.Tensor](), list[torch.Tensor]()
    if split(before, old) != split(after, new):
        raise Unreplayable("its cache changes in Python at each step")
    rebound = {i: new[i] for i in range(len(new)) if new[i] is not old[i]}
    if any(tensor.shape != old[index].shape for index, tensor in rebound.items()):
        raise Unreplayable("its cache has other tensors that grow than keys and values")
    return rebound


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """With a storage like the original's, or the recording would not fit that."""
    stored = cell_of(tensor).layout
    if stored.dtype != tensor.dtype:
        return tensor.clone()
    whole = tensor.as_strided(stored.shape, stored.strides, 0).clone()
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _exchanged(fields: Any, old: object, new: object) -> Any:
    for name in [name for name, value in fields.items() if value is old]:
        fields[name] = new
    return fields
