"""The layout of CPython's frames, through which a trace function sees an instruction's operands."""

import ctypes
import sys
import sysconfig
from types import FrameType, FunctionType
from typing import Any, Protocol

# The offsets below are those of `PyFrameObject` and `_PyInterpreterFrame` in these builds.
ARE_FRAMES_READABLE = (
    sys.implementation.name == "cpython"
    and (3, 11) <= sys.version_info[:2] <= (3, 13)
    and ctypes.sizeof(ctypes.c_void_p) == 8
    and object.__basicsize__ == 16
    and not sysconfig.get_config_var("Py_GIL_DISABLED")
)
_INTERPRETER_FRAME = 24
_FUNCTION = 0 if sys.version_info < (3, 12) else 16
_SLOTS = 72
_Slots = ctypes.py_object * (1 << 24)


class Slots(Protocol):
    """A running frame's variables, followed by its stack. An empty slot raises ValueError."""

    def __getitem__(self, index: int, /) -> Any: ...


def open_frame(frame: FrameType) -> tuple[FunctionType, Slots]:
    """The function that `frame` runs, and its slots. They are valid until it returns or yields."""
    address = ctypes.c_size_t.from_address(id(frame) + _INTERPRETER_FRAME).value
    function: Any = ctypes.py_object.from_address(address + _FUNCTION).value
    slots: Any = _Slots.from_address(address + _SLOTS)
    return function, slots
