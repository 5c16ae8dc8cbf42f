"""The layout of CPython's frames, through which a trace function sees an instruction's operands."""

import ctypes
import sys
import sysconfig
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any, Protocol

# The offsets below are those of `PyFrameObject` and `_PyInterpreterFrame` in these builds.
ARE_FRAMES_READABLE = (
    sys.implementation.name == "cpython"
    and (3, 11) <= sys.version_info[:2] <= (3, 14)
    and ctypes.sizeof(ctypes.c_void_p) == 8
    and object.__basicsize__ == 16
    and not sysconfig.get_config_var("Py_GIL_DISABLED")
)
_INTERPRETER_FRAME = 24
_FUNCTION = 0 if sys.version_info < (3, 12) else 16
_HAS_TAGS = sys.version_info >= (3, 14)
_SLOTS = 80 if _HAS_TAGS else 72
_BORROWED, _INTEGER = 1, 2  # bits of a tagged slot
_Objects, _Words = ctypes.py_object * (1 << 24), ctypes.c_size_t * (1 << 24)


class Slots(Protocol):
    """A running frame's variables, followed by its stack. An empty slot raises ValueError."""

    def __getitem__(self, index: int, /) -> Any: ...


class _TaggedSlots:
    """From Python 3.14 on, the low bits of a slot say whether it owns its object."""

    __slots__ = ("_words",)

    def __init__(self, address: int) -> None:
        self._words = _Words.from_address(address)

    def __getitem__(self, index: int, /) -> Any:
        address = self._words[index] & ~_BORROWED
        if address & _INTEGER:
            raise ValueError("the slot holds no object")
        return ctypes.py_object.from_buffer(ctypes.c_size_t(address)).value


_slots_at: Callable[[int], Any] = _TaggedSlots if _HAS_TAGS else _Objects.from_address


def open_frame(frame: FrameType) -> tuple[FunctionType, Slots]:
    """The function that `frame` runs, and its slots. They are valid until it returns or yields."""
    address = ctypes.c_size_t.from_address(id(frame) + _INTERPRETER_FRAME).value
    return _slots_at(address + _FUNCTION)[0], _slots_at(address + _SLOTS)
