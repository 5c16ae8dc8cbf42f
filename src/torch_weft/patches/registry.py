"""The list of every change that the package makes to PyTorch, JAX and other libraries.

A module declares its patches at its top level, which changes nothing, and `apply` makes them:

    @wrap("torch.some.function", "What goes wrong without it.", before="2.14")
    def _carefully(original, *args): ...

    @change("torch: a table of hooks", "What goes wrong without it.")
    def _add_hook(): ...  # for whatever is not one attribute

    def install():
        apply(__name__)

`docs/reference/patches.md` is generated from the declarations.
"""

import dataclasses
import functools
import re
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeAlias, TypedDict, TypeVar, Unpack

import torch

from torch_weft.internals.torch_names import OpOverload
from torch_weft.types import Kernel

ON_IMPORT = "import torch_weft"
# The keys at which a kernel precedes one that PyTorch has for all devices.
DEVICE_KEYS = ("AutogradPrivateUse1", "PrivateUse1")

Original: TypeAlias = Callable[..., object]
_Attribute = TypeVar("_Attribute")
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class Conditions(TypedDict, total=False):
    """See the fields of `Patch`."""

    since: str
    before: str
    when: str
    if_present: bool


@dataclasses.dataclass
class Patch:
    target: str  # begins with the library's name
    reason: str
    module: str  # the one that declares it
    make: Callable[[], object]
    since: str = ""  # the library's first version that needs it, if an earlier one does not
    before: str = ""  # its first version that no longer does
    when: str = ON_IMPORT  # what the user does that brings it about
    if_present: bool = False  # the target is an attribute that some installations lack
    is_applied: bool = False

    @property
    def library(self) -> str:
        return re.split(r"\W", self.target)[0]

    def is_needed(self) -> bool:
        if self.if_present and not _exists(self.target):
            return False
        if not (self.since or self.before):
            return True
        installed = _release(sys.modules[self.library].__version__)
        is_too_new = bool(self.before) and installed >= _release(self.before)
        return installed >= _release(self.since) and not is_too_new


PATCHES: dict[str, Patch] = {}
_lock = threading.RLock()
_aten = torch.library.Library("aten", "IMPL")


def declare(
    target: str, reason: str, module: str, make: Callable[[], object], **only: Unpack[Conditions]
) -> None:
    if target in PATCHES:
        raise ValueError(f"{target} is already patched by {PATCHES[target].module}")
    PATCHES[target] = Patch(target, reason, module, make, **only)


def change(
    target: str, reason: str, **only: Unpack[Conditions]
) -> Callable[[Callable[[], object]], None]:
    """Declare a function that makes a change. It can then be run by `apply` alone."""
    return lambda make: declare(target, reason, make.__module__, make, **only)


def replace(
    target: str, reason: str, **only: Unpack[Conditions]
) -> Callable[[Callable[[_Attribute], object]], None]:
    """Declare a function that takes the attribute at a dotted path and returns its successor."""

    def decorate(successor: Callable[[_Attribute], object]) -> None:
        make = functools.partial(substitute, target, successor)
        declare(target, reason, successor.__module__, make, **only)

    return decorate


def wrap(
    target: str, reason: str, **only: Unpack[Conditions]
) -> Callable[[Callable[..., object]], None]:
    """Declare a function that is called in the target's place, with the original first."""

    def decorate(function: Callable[..., object]) -> None:
        make = functools.partial(substitute, target, functools.partial(around, function))
        declare(target, reason, function.__module__, make, **only)

    return decorate


def override(operator: str, keys: Sequence[str], reason: str) -> Callable[[Kernel], None]:
    """Declare a kernel that takes the place of PyTorch's own, for some dispatch keys."""

    def decorate(kernel: Kernel) -> None:
        make = functools.partial(set_kernel, operator, keys, kernel)
        declare(f"torch.ops.aten.{operator}: {', '.join(keys)}", reason, kernel.__module__, make)

    return decorate


def each_time(
    target: str, reason: str, when: str
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Declare a function whose every call makes a change: for a thread, a block or an address."""

    def decorate(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        declare(target, reason, function.__module__, lambda: None, when=when)
        return function

    return decorate


def apply(module: str, when: str = ON_IMPORT) -> None:
    """Make the patches that a module declares for this occasion and these versions, each once."""
    with _lock:
        for patch in list(PATCHES.values()):
            is_due = (patch.module, patch.when) == (module, when) and not patch.is_applied
            if is_due and patch.is_needed():
                patch.make()
                patch.is_applied = True


def locate(target: str) -> tuple[object, str]:
    """The owner of the attribute at a dotted path, and its name there. It imports nothing."""
    *path, name = target.split(".")
    # A module that is still being imported is not yet an attribute of its package.
    depth = max(n for n in range(1, len(path) + 1) if ".".join(path[:n]) in sys.modules)
    return functools.reduce(getattr, path[depth:], sys.modules[".".join(path[:depth])]), name


def _exists(target: str) -> bool:
    try:
        return hasattr(*locate(target))
    except AttributeError:  # its owner is missing too
        return False


def substitute(target: str, successor: Callable[[_Attribute], object]) -> None:
    owner, name = locate(target)
    setattr(owner, name, successor(getattr(owner, name)))


def around(function: Callable[..., object], original: Original) -> Callable[..., object]:
    @functools.wraps(original, updated=())  # the original may be a class
    def wrapper(*args: object, **kwargs: object) -> object:
        return function(original, *args, **kwargs)

    return wrapper


def set_kernel(operator: str | OpOverload, keys: Sequence[str], kernel: Kernel) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key in keys:
            _aten.impl(operator, kernel, key)


def _release(version: str) -> tuple[int, ...]:
    """A nightly build, such as 2.14.0a0+git1, counts as the release that it leads to."""
    return tuple(map(int, re.findall(r"\d+", re.split(r"[^\d.]", version)[0])))
