"""The Python state that a step can reach, as a list of places and what each held."""

import argparse
import builtins
import collections
import functools
import operator
import random
import threading
import weakref
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Sized
from types import (
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from torch_weft.internals.capture_names import TENSOR_HOOKS, version_of
from torch_weft.replay.nests import VALUE_TYPES, Unreplayable, is_device_tensor
from torch_weft.replay.usage import Usage, is_infrastructure

MAX_ITEMS = 4096  # of a longer container, only the length is watched
MAX_ARRAY_BYTES = 1 << 20  # of a larger array, only a sample is watched
_NUMBERS = (*VALUE_TYPES, float, complex, np.generic)
_PLAIN_HOLDERS = (SimpleNamespace, argparse.Namespace, collections.UserDict, threading.local)


class Place(NamedTuple):
    """`read(owner, key)` gives what the place holds now."""

    read: Callable[..., object]
    owner: Any
    key: object

    @property
    def identity(self) -> Hashable:
        return (
            self.read,
            id(self.owner),
            self.key if type(self.key) in (str, int) else id(self.key),
        )

    @property
    def writer(self) -> Callable[..., None] | None:
        writers: dict[object, Callable[..., None]] = {
            operator.getitem: operator.setitem,
            getattr: setattr,
        }
        return writers.get(self.read)


class Seen(NamedTuple):
    place: Place
    value: object
    label: str


def length(container: Sized, _: None) -> int:
    return len(container)


def _members(container: Iterable[object], _: None) -> frozenset[object]:
    return frozenset(container)


def contents(array: Any, _: None) -> object:
    """Of a NumPy array or a CPU tensor."""
    is_tensor = isinstance(array, torch.Tensor)
    sample = array.reshape(-1)[:: 1 + array.nbytes // MAX_ARRAY_BYTES]
    if is_tensor:
        sample = sample.detach().resolve_conj().resolve_neg().cpu().contiguous()
        sample = sample.view(torch.uint8).numpy() if len(sample) else np.empty(0)
    return tuple(array.shape), array.dtype, is_tensor and version_of(array), sample.tobytes()


def _generator_state(
    generator: random.Random | np.random.Generator | np.random.RandomState, _: None
) -> str:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return repr([np.asarray(x).tobytes() for x in generator.get_state()])
    return repr(generator.getstate())


def attachments(tensor: torch.Tensor, names: Container[str]) -> tuple[object, ...]:
    """The tensor's hooks, and those of its attributes that are in `names`."""
    found: list[object] = [item for item in vars(tensor).items() if item[0] in names]
    for kind in TENSOR_HOOKS:
        if hooks := getattr(tensor, kind):
            found += [(kind, hook) for hook in hooks.values()]
    return tuple(found)


def host_randomness() -> object:
    """The state of the generators that live on the host, whose draws cannot be replayed."""
    legacy: Any = np.random.get_state()
    _, words, position, *_ = legacy
    return random.getstate(), words.tobytes(), position, torch.get_rng_state().numpy().tobytes()


def is_unchanged(before: Any, now: Any) -> bool:
    if before is now:
        return True
    if type(before) is not type(now):
        return False
    if type(before) is tuple:
        return len(before) == len(now) and all(map(is_unchanged, before, now))
    if isinstance(before, float | complex):
        return repr(before) == repr(now)
    return isinstance(before, (*_NUMBERS, frozenset, np.dtype)) and bool(before == now)


def snapshot(
    roots: Iterable[tuple[str, object]], usage: Usage, stop_at: frozenset[Hashable] = frozenset()
) -> dict[Hashable, Seen]:
    """Every place in reach, by identity. What the places in `stop_at` hold is not entered."""
    seen: dict[Hashable, Seen] = {}
    entered: set[int] = set()
    queue = collections.deque((label, _holding(root)) for label, root in roots)
    for namespace, names in usage.globals.values():
        queue += [
            (name, Place(operator.getitem if name in namespace else dict.get, namespace, name))
            for name in sorted(names)
            if name in namespace or name in vars(builtins)  # a new global may hide a builtin
        ]
    while queue:
        label, place = queue.popleft()
        try:
            value = place.read(place.owner, place.key)
        except (LookupError, AttributeError, ValueError):  # such as an empty slot or closure cell
            continue
        if type(place.owner) is not tuple or is_device_tensor(value):
            seen[place.identity] = Seen(place, value, label)
        if place.writer and place.identity not in stop_at and id(value) not in entered:
            entered.add(id(value))
            queue += _places_in(value, label, usage)
    return seen


def _places_in(value: Any, label: str, usage: Usage) -> Iterator[tuple[str, Place]]:
    if isinstance(value, (*_NUMBERS, LRScheduler)):
        return
    if is_device_tensor(value):
        yield from _attributes(value, label, TENSOR_HOOKS if value.requires_grad else ())
        yield from _mentioned(vars(value), label, usage)
        yield f"the attributes of {label}", Place(length, vars(value), None)
        return
    if isinstance(value, np.ndarray) or (
        isinstance(value, torch.Tensor) and value.is_cpu and value.layout == torch.strided
    ):
        yield f"the contents of {label}", Place(contents, value, None)
    elif isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
        yield f"the state of {label}", Place(_generator_state, value, None)
    elif isinstance(value, set | frozenset):
        yield label, Place(_members if len(value) <= MAX_ITEMS else length, value, None)
        yield from _keys(value, label)
    elif isinstance(value, dict | list | tuple | collections.deque):
        yield from _items(value, label)
    elif isinstance(value, FunctionType):
        if value.__code__ in usage.code:
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                yield name, Place(getattr, cell, "cell_contents")
            yield from _attributes(value, label, ("__defaults__", "__kwdefaults__"))
    elif isinstance(value, MethodType):
        yield from (("self", _holding(value.__self__)), (label, _holding(value.__func__)))
    elif isinstance(value, staticmethod | classmethod):
        yield label, _holding(value.__func__)
    elif isinstance(value, property):
        yield from ((label, _holding(value.fget)), (label, _holding(value.fset)))
    elif isinstance(value, weakref.ref):
        yield label, _holding(value())
    elif isinstance(value, functools.partial):
        yield from _attributes(value, label, ("func", "args", "keywords"))
    elif isinstance(value, Iterator) and {"next", "__next__"} & usage.user_names:
        raise Unreplayable(f"it may advance the iterator {label}")
    if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        yield label, _holding(value.__wrapped__)
    yield from _named_places(value, label, usage)


def _holding(value: object) -> Place:
    """A place that cannot change: it only leads on to `value`."""
    return Place(operator.getitem, (value,), 0)


def _keys(container: Collection[object], label: str) -> Iterator[tuple[str, Place]]:
    if len(container) <= MAX_ITEMS:
        objects = (key for key in list(container) if not isinstance(key, _NUMBERS))
        yield from ((f"a member of {label}", _holding(key)) for key in objects)


def _items(container: Collection[object], label: str) -> Iterator[tuple[str, Place]]:
    yield f"the length of {label}", Place(length, container, None)
    if len(container) <= MAX_ITEMS:
        for key in list(container) if isinstance(container, dict) else range(len(container)):
            shown = repr(key) if isinstance(key, str | int) else "..."
            yield f"{label}[{shown}]", Place(operator.getitem, container, key)
    if isinstance(container, dict):
        yield from _keys(container, label)


def _attributes(owner: object, label: str, names: Iterable[str]) -> Iterator[tuple[str, Place]]:
    return ((f"{label}.{name}", Place(getattr, owner, name)) for name in names)


def _mentioned(namespace: Iterable[str], label: str, usage: Usage) -> Iterator[tuple[str, Place]]:
    names = (name for name in list(namespace) if name in usage.attributes)
    return ((f"{label}.{name}", Place(operator.getitem, namespace, name)) for name in names)


def _named_places(value: object, label: str, usage: Usage) -> Iterator[tuple[str, Place]]:
    """The attributes that the step's code mentions."""
    kind = type(value)
    if isinstance(value, ModuleType | type | FunctionType):
        if is_infrastructure(value.__name__ if isinstance(value, ModuleType) else value.__module__):
            return
    elif is_infrastructure(kind.__module__) and not (
        kind.__module__.startswith("torch.") or isinstance(value, _PLAIN_HOLDERS)
    ):
        return
    if isinstance(value, CellType) or kind.__module__.startswith(("torch._", "torch.backends")):
        return
    namespace = getattr(value, "__dict__", {})
    yield from _mentioned(namespace, label, usage)
    if isinstance(value, ModuleType | FunctionType):
        return
    classes = value.__mro__[1:] if isinstance(value, type) else kind.__mro__
    if not isinstance(value, type):
        yield f"the class of {label}", Place(getattr, value, "__class__")
        if hasattr(value, "__dict__"):  # a new attribute may hide one of the class
            yield f"the attributes of {label}", Place(length, namespace, None)
        slots = (n for c in classes for n, v in vars(c).items() if type(v) is MemberDescriptorType)
        yield from _attributes(value, label, usage.attributes.intersection(slots))
    yield from ((c.__name__, _holding(c)) for c in classes)


class StateGuard:
    """Checks, in a few calls into C, that some places hold what they held."""

    def __init__(self, watched: Iterable[Seen]) -> None:
        watched = list(watched)
        self._sized = [seen for seen in watched if seen.place.read is length]
        self._others = [seen for seen in watched if seen.place.read is not length]
        self._empty = [seen.place.owner for seen in self._sized if not seen.value]  # most: hooks
        self._containers = [seen.place.owner for seen in self._sized if seen.value]
        self._lengths = [seen.value for seen in self._sized if seen.value]
        self._groups = []
        for read in dict.fromkeys(seen.place.read for seen in self._others):
            group = [seen for seen in self._others if seen.place.read is read]
            owners, keys = ([getattr(s.place, part) for s in group] for part in ("owner", "key"))
            self._groups.append((read, owners, keys, [seen.value for seen in group]))

    def holds(self) -> bool:
        if any(self._empty) or list(map(len, self._containers)) != self._lengths:
            return False
        try:
            for read, owners, keys, values in self._groups:
                if not all(map(operator.is_, map(read, owners, keys), values)):
                    now = list(map(read, owners, keys))
                    if not all(map(is_unchanged, values, now)):
                        return False
                    values[:] = now
        except (LookupError, AttributeError, ValueError):
            return False
        return True

    def first_change(self) -> Seen | None:
        return next((seen for seen in (*self._others, *self._sized) if has_changed(seen)), None)


def has_changed(seen: Seen) -> bool:
    try:
        return not is_unchanged(seen.value, seen.place.read(seen.place.owner, seen.place.key))
    except (LookupError, AttributeError, ValueError):
        return True
