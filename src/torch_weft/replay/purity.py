"""The C code that a replay may leave out. Any other is a reason to run a step uncaptured."""

import functools
import io
import re
from collections.abc import Sequence
from types import BuiltinFunctionType, WrapperDescriptorType
from typing import Any

import torch

from torch_weft.dispatch.tensors import is_weft
from torch_weft.internals.capture_names import SCRIPT_CALLABLES
from torch_weft.internals.torch_names import pytree
from torch_weft.replay.nests import IMMUTABLE_TYPE

DEBUGGER = "a debugger or another trace function is at work"
FILE = "it uses a file"
HOST_DRAW = "it draws random numbers on the host"
NEW_THREAD = "it starts another thread"
PYBIND_RECORDS = ("PyCapsule", "pybind11_detail_function")  # what its functions are bound to
_CLOCK = "it uses the clock"
_HEAP_TYPE = 1 << 9  # a flag of a class
_IN_MEMORY = (io.StringIO, io.BytesIO)
_PYTORCHS_OPERATORS = ("aten.", "prim.", "prims.", "profiler.")
_EXTENSION = "an extension"

# Their functions depend on their arguments and on guarded state, and change nothing else.
_PURE_LIBRARIES = frozenset(
    """builtins types typing _typing _abc _ast ast collections _collections itertools functools
    _functools operator _operator weakref _weakref _contextvars math cmath array _heapq _bisect
    _struct _string re _sre _codecs unicodedata binascii _json _hashlib datetime decimal _warnings
    torch numpy ml_dtypes jax jaxlib optree pydantic_core _front""".split()  # noqa: SIM905
)
# Of other libraries, only these are.
_PURE_NAMES = {
    "sys": r"_getframe\w*|exc_info|exception|intern|audit|is_finalizing|get(sizeof|recursionlimit)",
    "posix": r"fspath|getpid|_path_(normpath|splitroot\w*)|putenv|unsetenv",
    "_thread": r"allocate_lock|lock|RLock|_local|get_ident|__\w+attr(ibute)?__",
    "_pickle": ".*",  # a file among the arguments is a reason by itself
}
# A module, its functions that are not pure, and what they do.
_EFFECTS = (
    ("builtins", "print", "it prints"),
    ("builtins", "input", "it reads input"),
    ("builtins|sys", "breakpoint(hook)?|[gs]ettrace", DEBUGGER),
    ("_?io", ".*", FILE),
    ("time", ".*", _CLOCK),
    ("datetime", "now|utcnow|today", _CLOCK),
    (r"_random|numpy\.random.*", ".*", HOST_DRAW),
    ("decimal", r"\w+context", "it uses the context of decimal numbers"),
    ("posix", "urandom|getrandom", HOST_DRAW),
    ("_thread", r"start_\w+", NEW_THREAD),
    ("numpy.*", "fromfile|tofile|dump", FILE),
    ("torch.*", r"\w*_file(name)?(_\w+)?|PyTorchFile\w+|import_ir_module|save", FILE),
    ("torch.*", "_print", "it prints"),
    ("torch.*", r"\w*barrier", "it waits for other processes"),
)


def obstacle_in(callee: Any, module: str, args: Sequence[object]) -> str | None:
    """What a replay would leave out with this call of C code."""
    if module == "_io" and (callee in _IN_MEMORY or (args and type(args[0]) in _IN_MEMORY)):
        return None  # its contents are guarded
    if module == "torch._C._distributed_c10d" and any(map(_crosses_processes, args)):
        return "it exchanges values on the host with other processes"
    # It is the first argument if its class's `__call__` has been wrapped.
    scripts: list[Any] = [x for x in (callee, *args[:1]) if issubclass(type(x), SCRIPT_CALLABLES)]
    if any("prim::Print" in str(script.inlined_graph) for script in scripts):
        return "it prints"
    return _effect_of(module, str(getattr(callee, "__name__", type(callee).__name__)))


def is_unknown_on_host(operator: object, args: Sequence[object]) -> bool:
    """Whether an extension's operator is called on values that the device will never see."""
    if str(operator).startswith(_PYTORCHS_OPERATORS):
        return False
    return not any(isinstance(x, torch.Tensor) and is_weft(x) for x in pytree.tree_leaves(args))


def _crosses_processes(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_crosses_processes, value))
    is_on_host = isinstance(value, torch.Tensor) and value.is_cpu
    return is_on_host or isinstance(value, torch.distributed.Store)


@functools.cache
def _effect_of(module: str, name: str) -> str | None:
    for modules, names, effect in _EFFECTS:
        if re.fullmatch(modules, module) and re.fullmatch(names, name):
            return effect
    if module.partition(".")[0] in _PURE_LIBRARIES:
        return None
    if module in _PURE_NAMES and re.fullmatch(_PURE_NAMES[module], name):
        return None
    return f"it calls {name} of {module}, whose code cannot be watched"


def has_unknown_state(kind: type) -> bool:
    """Whether C code that is not known to be pure keeps part of an instance, as with a file."""
    if kind.__name__.startswith(PYBIND_RECORDS):
        return False
    library = _home_of(_base_in_c(kind)).partition(".")[0]
    return library not in _PURE_LIBRARIES and library != "_thread"


def module_of(callee: Any) -> str:
    """The module whose C code a call runs."""
    if isinstance(callee, type):
        return _home_of(_base_in_c(callee))
    if (owner := getattr(callee, "__objclass__", None)) is not None:
        return _home_of(owner)
    wrapped = getattr(callee, "__wrapped__", None)  # by a cache, for one
    if type(wrapped) is BuiltinFunctionType:
        return module_of(wrapped)
    if wrapped is not None or not _is_in_c(type(callee)):
        return _home_of(_base_in_c(type(callee)))
    if isinstance(module := getattr(callee, "__module__", None), str):
        return module
    if (owner := getattr(callee, "__self__", None)) is None:
        return _home_of(type(callee))
    classes = (*owner.__mro__, *type(owner).__mro__) if isinstance(owner, type) else None
    in_c = filter(_is_in_c, classes or type(owner).__mro__)
    return _home_of(next((c for c in in_c if callee.__name__ in vars(c)), type(owner)))


def _base_in_c(kind: type) -> type:
    return next(filter(_is_in_c, kind.__mro__))


def _is_in_c(kind: type) -> bool:
    if kind.__flags__ & IMMUTABLE_TYPE or not kind.__flags__ & _HEAP_TYPE:
        return True
    new, init = vars(kind).get("__new__"), vars(kind).get("__init__")
    return (
        (type(new) is BuiltinFunctionType and new.__self__ is kind)
        or (type(init) is WrapperDescriptorType and init.__objclass__ is kind)
        or type(init).__name__ == "instancemethod"  # from pybind11
    )


def _home_of(kind: type) -> str:
    """An extension's class that names no module passes for a built-in one."""
    is_nameless = kind.__module__ == "builtins" and kind.__flags__ & _HEAP_TYPE
    return _EXTENSION if is_nameless else str(kind.__module__)
