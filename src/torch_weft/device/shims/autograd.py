"""Keeps an exception in a backward pass from aborting the process, and its order repeatable.

While C++ unwinds a Python error, it asks the device guard for its type. With the error still
pending, that call into Python fails, inside a destructor. So the guard takes the error, and the
patched `run_backward` raises it where the engine says that it has lost one. A signal's handler that
raised during such a call would abort too, so a signal that lands there waits for the pass to end.
"""

import ctypes
import threading
from types import FrameType
from typing import Any

import torch

from torch_weft.device.shims import checkpoint
from torch_weft.internals.torch_names import PRIVATE_USE_1, DeviceGuard
from torch_weft.runtime.engine import engine
from torch_weft.runtime.interrupts import uninterrupted

# ctypes raises any error that is pending when a function of the C API returns.
_raise_pending_error = ctypes.pythonapi.PyErr_Occurred
_taken = threading.local()


def _take_pending_error() -> None:
    try:
        _raise_pending_error()
    except BaseException as error:
        _taken.error = error


def _may_be_in_guard(frame: FrameType) -> bool:
    _take_pending_error()
    return frame.f_globals is globals()


class Guard(DeviceGuard):
    def type_(self) -> Any:
        _take_pending_error()
        return PRIVATE_USE_1


class _Engine:
    """Stands in for autograd's engine object, whose methods cannot be replaced."""

    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        if not engine.in_backward:
            engine.tape.backward_passes += 1
            checkpoint.start_backward()
        engine.in_backward += 1
        try:
            # Device threads would interleave operators differently each time, and they do not
            # exist at all if a backward pass ran before this package was imported.
            with torch.autograd.set_multithreading_enabled(False), uninterrupted(_may_be_in_guard):
                return self._wrapped.run_backward(*args, **kwargs)
        except SystemError:
            if (error := vars(_taken).pop("error", None)) is None:
                raise
            raise error from error.__cause__
        finally:
            engine.in_backward -= 1


def install() -> None:
    variable: Any = torch.autograd.Variable
    variable._execution_engine = _Engine(variable._execution_engine)
