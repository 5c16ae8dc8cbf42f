"""What a step uses outside Python's objects, and a replay can still respect: flags and locks."""

import contextlib
import functools
import re
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_weft.dispatch.tensors import DEVICE_TYPE
from torch_weft.internals.capture_names import SCRIPT_CALLABLES, function_modes
from torch_weft.patches.aliases import renamed
from torch_weft.platforms.base import HOST
from torch_weft.replay.nests import Unreplayable
from torch_weft.replay.objects import ATOMS

LOCK_TYPES = (type(threading.Lock()), type(threading.RLock()))
_GETTER = re.compile(r"_?(get|is|are)_\w+|getpid")
_SETTER = re.compile(r"_?set_(\w+)")


class Flags(NamedTuple):
    """Settings that C code keeps, each with the call that reads it."""

    readers: tuple[Callable[[], object], ...] = ()
    values: tuple[object, ...] = ()

    def hold(self) -> bool:
        return tuple([read() for read in self.readers]) == self.values


class Surroundings:
    def __init__(self) -> None:
        self.may_draw = False  # from the CPU's generator, inside code that cannot be watched
        self._readers: dict[tuple[object, ...], Callable[[], object]] = {}
        self._locks: dict[Any, int] = {}  # how many more times each was acquired than released

    def note_call(self, callee: Any, module: str, args: Sequence[object]) -> None:
        if isinstance(callee, SCRIPT_CALLABLES):
            self.may_draw = True
        if not (module.startswith(("torch", "posix", "_thread")) and _are_plain(args)):
            return
        name = getattr(callee, "__name__", "")
        if _GETTER.fullmatch(name):
            self._note_flag(callee, args)
        elif setter := _SETTER.fullmatch(name):
            for prefix in ("get_", "_get_", "is_", "_is_"):
                if getter := getattr(sys.modules.get(module), prefix + setter[1], None):
                    self._note_flag(getter, args[:-1])

    def _note_flag(self, getter: Callable[..., object], args: Sequence[object]) -> None:
        self._readers.setdefault((getter, *args), functools.partial(getter, *args))

    def flags(self) -> Flags:
        """As they are once the step is over, since it may have switched them for a while."""
        values = {}
        for read in self._readers.values():
            with contextlib.suppress(Exception):  # it had a meaning only inside the step
                if type(value := read()) in ATOMS:
                    values[read] = value
        return Flags(tuple(values), tuple(values.values()))

    def note_lock(self, lock: object, method: str) -> None:
        change = {"acquire": 1, "release": -1}.get(method, 0)
        self._locks[lock] = self._locks.get(lock, 0) + change

    def locks(self) -> list[Any]:
        if any(self._locks.values()):
            raise Unreplayable("it leaves a lock held, or releases one")
        return list(self._locks)


def _are_plain(args: Sequence[object]) -> bool:
    return ATOMS.issuperset(map(type, args))


def draws_on_host(name: str, args: Sequence[object]) -> bool:
    """Whether this call of PyTorch's may draw from the CPU's default generator."""
    if not _is_random(name) or any(isinstance(arg, torch.Generator) for arg in args):
        return False
    named = [str(renamed(arg)) for arg in args if isinstance(arg, str | torch.device)]
    held = [arg.device.type for arg in args if isinstance(arg, torch.Tensor)]
    default = [mode.type for mode in function_modes() if isinstance(mode, torch.device)]
    devices = [name.partition(":")[0] for name in (*named, *held, *default[::-1])]
    known = (kind for kind in devices if kind in (HOST.type, "meta", DEVICE_TYPE))
    return next(known, HOST.type) == HOST.type


@functools.cache
def _is_random(name: str) -> bool:
    operator = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    forms = [getattr(operator, form) for form in getattr(operator, "overloads", tuple)()]
    return "dropout" in name or any(torch.Tag.nondeterministic_seeded in f.tags for f in forms)
