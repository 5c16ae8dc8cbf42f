"""The private names behind autocast, generators and `torch.accelerator`."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.jit import _builtins

_C: Any = torch._C
IMMUTABLE_TYPE = 1 << 8  # a flag of a class
_FLAGS_FIELD = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)  # `tp_flags`

# `torch.autocast(enabled=False)` costs twenty times as much.
without_autocast = functools.partial(
    _C._ExcludeDispatchKeyGuard, _C.DispatchKeySet(_C.DispatchKey.AutocastPrivateUse1)
)

# False for the wrappers that `torch.func` makes.
has_storage = _C._has_storage


def generator_identity(generator: Any) -> int:
    """The same for every Python object over one generator: a kernel may get a new one."""
    return generator._cdata


def intercept_calls(builtin: type, call: Callable[..., object]) -> None:
    """Give a class that is defined in C a metaclass, as CPython's `Py_SET_TYPE` does."""
    # A class from C with no `__module__` of its own would show its metaclass's, to pickle too.
    members = {"__call__": call, "__module__": builtin.__module__}
    metaclass = type(f"{builtin.__name__}Meta", (type(builtin),), members)
    type_field = id(builtin) + object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)
    assert ctypes.c_void_p.from_address(type_field).value == id(type(builtin))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(metaclass))
    ctypes.c_void_p.from_address(type_field).value = id(metaclass)


def set_on_builtin(builtin: type, name: str, value: object) -> None:
    """`setattr` for a class that is defined in C. It updates the class's slots too."""
    flags = ctypes.c_ulong.from_address(id(builtin) + _FLAGS_FIELD)
    assert flags.value == builtin.__flags__
    immutable = flags.value & IMMUTABLE_TYPE
    flags.value ^= immutable
    try:
        setattr(builtin, name, value)
    finally:
        flags.value |= immutable


def script_as(function: object, builtin: object) -> None:
    """Have TorchScript, which knows its built-in functions by address, take one for another."""
    if operator := _builtins._find_builtin(builtin):
        _builtins._register_builtin(function, operator)


def remove_kernels(library: torch.library.Library) -> None:
    library._destroy()


def aten_schemas() -> list[torch.FunctionSchema]:
    return [schema for schema in _C._jit_get_all_schemas() if schema.name.startswith("aten::")]


DispatchKey = _C.DispatchKey
HigherOrderOperator = torch._ops.HigherOrderOperator
dispatch_modes = _C._len_torch_dispatch_stack


def let_autocast_pass_higher_order_operators() -> None:
    """Those that exist, and those that are yet to be made."""
    key = DispatchKey.AutocastPrivateUse1
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for operator in torch._ops._higher_order_ops.values():
        operator.fallthrough(key)


def flex_mapping() -> tuple[Any, Any]:
    """What maps a function of `flex_attention` over all scores, and the mode that it runs in."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
    from torch.nn.attention.flex_attention import _vmap_for_bhqkv

    return _vmap_for_bhqkv, TransformGetItemToIndex
