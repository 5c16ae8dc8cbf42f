"""Prints, as JSON, what importing and using weft changes in other modules with no declaration."""

import functools
import importlib.util
import json
import sys
import types

import jax
import torch

OURS = ("torch_weft", "torch.weft", "torch_xla", "__main__", "__mp_main__")
PACKAGE = importlib.util.find_spec("torch_weft").submodule_search_locations[0]
# PyTorch renames members of these itself when it is given a device's name.
RENAMED = (torch.profiler.DeviceType, torch.profiler.ProfilerActivity)


def author(value):
    """The module of weft that defines a value, if one does. `functools.wraps` cannot hide it."""
    kind = type(value)
    if kind is types.FunctionType:
        return value.__globals__["__name__"] if PACKAGE in value.__code__.co_filename else None
    if kind in (staticmethod, classmethod, types.MethodType):
        return author(value.__func__)
    if kind in (property, functools.partial):
        return author(value.fget if kind is property else value.func)
    module = str((value if issubclass(kind, type) else kind).__module__)
    return module if module.startswith("torch_weft") else None


def attributes():
    """Of each module that is not weft's, and of each class in one."""
    owners = {}
    for name, module in list(sys.modules.items()):
        if isinstance(module, types.ModuleType) and not name.startswith(OURS):
            owners[id(module)] = name, module
            for value in list(vars(module).values()):
                if issubclass(type(value), type) and not author(value) and value not in RENAMED:
                    owners[id(value)] = f"{value.__module__}.{value.__name__}", value
    return {
        (owner_id, key): (f"{name}.{key}", value)
        for owner_id, (name, owner) in owners.items()
        for key, value in list(vars(owner).items())
    }


def entries(table):
    """Of a table of hooks, whose rows may be tuples."""
    if issubclass(type(table), list | dict) and table is not sys.modules:
        for row in list(dict.values(table) if isinstance(table, dict) else table):
            yield from row if issubclass(type(row), tuple) else [row]


def undeclared():
    applied = [patch for patch in registry.PATCHES.values() if patch.is_applied]
    targets = [registry.locate(patch.target) for patch in applied if ":" not in patch.target]
    targets += map(registry.locate, aliases.factories())  # declared all at once
    places = {(id(owner), name) for owner, name in targets}
    successors = {id(getattr(*target)) for target in targets}
    changers = {None, *(patch.module for patch in applied if ":" in patch.target)}
    found = []
    for place, (name, value) in attributes().items():
        _, old = before.get(place, (name, value))
        # A library's own counters and caches change too, but its functions and classes do not.
        is_replaced = old is not value and (callable(old) or isinstance(old, property))
        # A module that loads later may import a patched function by name.
        is_declared = place in places or (place not in before and id(value) in successors)
        is_patched = (is_replaced or author(value)) and not is_declared
        if is_patched or any(author(entry) not in changers for entry in entries(value)):
            found.append(name)
    return sorted(found)


before = attributes()

import safetensors.torch  # noqa: E402, F401

import torch_weft.compat  # noqa: E402
from torch_weft.patches import aliases, registry  # noqa: E402

torch_weft.compat.install()
torch.ones(2, device="weft", requires_grad=True).sum().backward()
due = [p for p in registry.PATCHES.values() if p.when == registry.ON_IMPORT and p.is_needed()]
report = {"not applied": [patch.target for patch in due if not patch.is_applied]}

# The search must find these three, and nothing else.
jax.numpy.tanh = torch.tanh
torch.nn.Module.sync = torch_weft.sync
torch.nn.modules.module.register_module_forward_hook(torch_weft.sync)
print(json.dumps(report | {"undeclared": undeclared()}))
