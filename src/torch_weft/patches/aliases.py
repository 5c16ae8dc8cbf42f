"""Makes another device's name, such as "cuda" or "xla", mean "weft" wherever PyTorch takes one.

C++ knows those names as types of their own, so they are replaced before it sees them. Only the
functions that take a device are wrapped. A function mode would slow every operator, and reach one
thread alone.
"""

import functools
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import torch
from torch.serialization import STORAGE

from torch_weft.dispatch.tensors import DEVICE, DEVICE_TYPE
from torch_weft.internals.ecosystem_names import aten_schemas, intercept_calls, script_as
from torch_weft.patches import registry
from torch_weft.patches.pinning import mark_as_pinned
from torch_weft.patches.registry import Original

_ON_ALIAS = 'the device is also named "cuda" or "xla"'
_aliases: set[str] = set()
# Those that take a device, and are no operator of the same name.
_WITHOUT_SCHEMA = """
    asarray fft.fftfreq fft.rfftfreq nested.nested_tensor Tensor.new Tensor.new_tensor
"""


def add(name: str) -> None:
    _aliases.add(name)
    registry.apply(__name__, _ON_ALIAS)


def has(name: str) -> bool:
    return name in _aliases


def renamed(device: object) -> object:
    """For the name of a device, or of its type. Every index means this process's one device."""
    if isinstance(device, str):
        kind, colon, index = device.partition(":")
        if kind in _aliases and (index.isdecimal() or not colon):
            return f"{DEVICE_TYPE}:0" if colon else DEVICE_TYPE
    return device


def translated(device: object) -> object:
    """A `torch.device` was translated when it was made."""
    return DEVICE if type(device) is int and device >= 0 else renamed(device)


def translating(
    function: Original,
    name: str = "device",
    position: int | None = None,
    translate: Callable[[object], object] = translated,
) -> Original:
    """`function`, with one parameter translated. It may be given by name, or at `position`."""

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        if name in kwargs:
            kwargs[name] = translate(kwargs[name])
        elif position is not None and position < len(args):
            args = (*args[:position], translate(args[position]), *args[position + 1 :])
        return function(*args, **kwargs)

    return _in_place_of(function, call)


def _in_place_of(original: Original, call: Original) -> Original:
    return Translating(original, call) if isinstance(original, BuiltinFunctionType) else call


class Translating:
    """Takes the place of a function in C, and equals it: `__torch_function__` gets the original."""

    def __init__(self, original: Original, call: Original) -> None:
        functools.update_wrapper(self, original, updated=())
        self.__wrapped__, self._call = original, call
        script_as(self, original)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._call(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For Dynamo, which asks `isinstance`."""
        return BuiltinFunctionType

    def __getattr__(self, name: str) -> object:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other == self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> Any:
        return self.__wrapped__.__reduce__()


def factories() -> set[str]:
    """The paths of the functions and methods that take `device=`."""
    takers = (s for s in aten_schemas() if any(a.name == "device" for a in s.arguments))
    operators = {schema.name.removeprefix("aten::") for schema in takers}
    names = {name for name in operators if isinstance(vars(torch).get(name), BuiltinFunctionType)}
    names |= {f"Tensor.{name}" for name in operators if name.startswith("new_")}
    return {f"torch.{name}" for name in (*names, *_WITHOUT_SCHEMA.split())}


_WHY = "It must get this device's own name."


@registry.change("torch: every function and method that takes `device=`", _WHY, when=_ON_ALIAS)
def _translate_factories() -> None:
    for path in factories():
        registry.substitute(path, _translating_factory)


def _translating_factory(factory: Any) -> Original:
    @functools.wraps(factory)
    def call(*args: object, **kwargs: object) -> object:
        if "device" in kwargs:
            kwargs["device"] = translated(kwargs["device"])
        if kwargs.get("pin_memory"):  # there is no pinned allocator
            return mark_as_pinned(factory(*args, **kwargs | {"pin_memory": False}))
        return factory(*args, **kwargs)

    return _in_place_of(factory, call)


def _translate_argument(target: str, name: str, position: int | None) -> None:
    @registry.replace(target, _WHY, when=_ON_ALIAS)
    def successor(function: Original) -> Original:
        return translating(function, name, position)


_translate_argument("torch.Tensor.to", "device", 1)
_translate_argument("torch._C._nn._parse_to", "device", 0)
_translate_argument("torch.autocast.__init__", "device_type", 1)
_translate_argument("torch.amp.custom_fwd", "device_type", None)
_translate_argument("torch.amp.custom_bwd", "device_type", None)
_translate_argument("torch.is_autocast_enabled", "device_type", 0)
_translate_argument("torch.set_autocast_enabled", "device_type", 0)
_translate_argument("torch.get_autocast_dtype", "device_type", 0)
_translate_argument("torch.set_autocast_dtype", "device_type", 0)


@registry.wrap("torch.amp.GradScaler.__init__", _WHY, when=_ON_ALIAS)
def _scale_on(
    original: Original, scaler: object, device: str = "cuda", *args: object, **kwargs: object
) -> None:
    original(scaler, renamed(device), *args, **kwargs)


@registry.change("torch.device: its metaclass", _WHY, when=_ON_ALIAS)
def _translate_devices() -> None:
    def call(cls: type, *args: object, **kwargs: object) -> torch.device:
        device = type.__call__(cls, *args, **kwargs)  # it raises for what is malformed
        # A real GPU's device, on which cold code may run, stays what it is.
        if device.type not in _aliases or (args and type(args[0]) is cls):
            return device
        return type.__call__(cls, DEVICE_TYPE) if device.index is None else DEVICE

    intercept_calls(torch.device, call)


@registry.change(
    "torch.serialization: a deserializer",
    "A tensor that is loaded to a location of that name must come to this device.",
    when=_ON_ALIAS,
)
def _load_on_weft() -> None:
    torch.serialization.register_package(5, lambda storage: None, _restore)


def _restore(storage: STORAGE, location: str) -> STORAGE | None:
    if renamed(location) == location:
        return None
    return torch.serialization.default_restore_location(storage, str(DEVICE))
