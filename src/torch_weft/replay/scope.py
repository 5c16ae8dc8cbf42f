"""Which frames of a call are watched. All are, but for the device's own work and bookkeeping."""

import enum
import functools
import os
import sysconfig
from types import FrameType

import numpy as np

from torch_weft.diagnostics.events import LIBRARY_PATHS, PACKAGE, TORCH
from torch_weft.internals.capture_names import DYNAMO_FORGETS, DYNAMOS_BOOKKEEPING, SETS_FX_FLAG
from torch_weft.patches import autograd

STDLIB = sysconfig.get_path("stdlib") + os.sep
_SITE = os.path.dirname(os.path.dirname(np.__file__)) + os.sep

# What these do ends up on the tape. Any other file of this package is watched like a library.
_INNER_FOLDERS = "compiler diagnostics graph platforms runtime scheduling"
_DEVICE_FOLDERS = f"{_INNER_FOLDERS} device dispatch distributed internals"
_WATCHER_FILES = "ambient backward history nests optimizers recorder stepping tracer"
_DEVICE = (
    *(PACKAGE + name + os.sep for name in _DEVICE_FOLDERS.split()),
    *(f"{PACKAGE}replay{os.sep}{name}.py" for name in _WATCHER_FILES.split()),
    autograd.__file__,
)
# The kernels among them that run a function which they are given.
_GIVEN_FUNCTIONS = tuple(
    f"{PACKAGE}dispatch{os.sep}{name}.py"
    for name in ("bodies", "control_flow", "fallback", "flex_attention")
)
_INNER_MODULES = (*(name + "." for name in _INNER_FOLDERS.split()), "replay.lessons")
_JAX = tuple(_SITE + name + os.sep for name in ("jax", "jaxlib"))
_TOOLS = (PACKAGE, TORCH, _SITE + "numpy" + os.sep, "<")
# Their state does not bear on what a step computes: warnings, imports and caches.
_BOOKKEEPING = (
    *(STDLIB + name for name in ("warnings.py", "_py_warnings.py", "typing.py")),
    *(STDLIB + name + os.sep for name in ("importlib", "re")),
    DYNAMOS_BOOKKEEPING,
    "<frozen importlib",
    "<frozen abc",
)
# A weak container's callback, which runs wherever one of its members happens to die.
_FORGETS = ("__init__.<locals>.remove", "__init__.<locals>._remove", *DYNAMO_FORGETS)
_BOOKKEEPING_FUNCTIONS = (*_FORGETS, SETS_FX_FLAG)


class Kind(enum.Enum):
    BOOKKEEPING = enum.auto()  # never watched
    DEVICE = enum.auto()  # nor is this, so what it is given counts as read in full
    TOOL = enum.auto()  # a library that the device uses too: watched if its caller is
    LIBRARY = enum.auto()  # watched if its caller is, or is the device
    USER = enum.auto()  # always watched


@functools.cache
def kind_of(path: str) -> Kind:
    if path.startswith(_BOOKKEEPING):
        return Kind.BOOKKEEPING
    if path.startswith((*_DEVICE, *_JAX)) and path not in _GIVEN_FUNCTIONS:
        return Kind.DEVICE
    if path.startswith(_TOOLS) or (path.startswith(STDLIB) and "-packages" not in path):
        return Kind.TOOL
    return Kind.LIBRARY if path.startswith(LIBRARY_PATHS) else Kind.USER


def is_watched(frame: FrameType | None) -> bool:
    """Autograd's engine calls hooks from a frame that must not be disturbed."""
    return frame is not None and bool(frame.f_trace or frame.f_code.co_name == "run_backward")


def is_to_be_watched(frame: FrameType, kind: Kind, root: FrameType | None) -> bool:
    """`root` is the frame that makes the watched call."""
    if kind is Kind.USER:
        return True
    if kind is Kind.BOOKKEEPING or kind is Kind.DEVICE or (caller := frame.f_back) is None:
        return False
    is_called_back = kind is Kind.LIBRARY and caller.f_code.co_filename.startswith(PACKAGE)
    is_reached = caller is root or is_watched(caller) or is_called_back
    return is_reached and not frame.f_code.co_qualname.endswith(_BOOKKEEPING_FUNCTIONS)


def is_devices_own(kind: type) -> bool:
    """Whether the objects of this class are the device's inner state, which no guard holds."""
    package, _, module = str(kind.__module__).partition(".")
    return package == "torch_weft" and module.startswith(_INNER_MODULES)
