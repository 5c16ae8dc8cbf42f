"""Finds what a step can reach, and afterwards puts all of it back as it was."""

import collections
import contextlib
import functools
import gc
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torch_weft.diagnostics.metrics import counters
from torch_weft.dispatch import rng
from torch_weft.dispatch.tensors import all_cells
from torch_weft.internals.capture_names import version_of
from torch_weft.internals.storages import set_versions
from torch_weft.replay.compiled import CompiledFunction
from torch_weft.replay.objects import LIBRARY_PATHS

Undo = Callable[[], object]
_LARGEST_COPY = 16 << 20  # bytes of a tensor or an array on the host
_ALWAYS_WATCHED = (torch.nn.Module, Optimizer, LRScheduler, rng.Generator)
_SEQUENCES = (list, collections.deque)
_NAMESPACES = ("SimpleNamespace", "Namespace")
_WRAPPERS = (types.MethodType, functools.partial, tuple, frozenset)


@contextlib.contextmanager
def preserved(*roots: object) -> Iterator[list[torch.Tensor]]:
    """Gives the tensors that it found. The tape must be empty, before the block and after it."""
    cells = [(cell, cell.layout, cell.buffer) for cell in all_cells()]
    watched = [value for value in gc.get_objects() if issubclass(type(value), _ALWAYS_WATCHED)]
    walk = _Walk([*roots, *watched, vars(counters)])
    host_states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield walk.tensors
    finally:
        for cell, layout, buffer in cells:
            cell.restore(layout, buffer)
        with torch.no_grad():
            for undo in walk.undo:
                undo()
        random.setstate(host_states[0])
        np.random.set_state(host_states[1])
        torch.set_rng_state(host_states[2])


class _Walk:
    def __init__(self, pending: list[object]) -> None:
        self.undo: list[Undo] = []
        self.tensors: list[torch.Tensor] = []
        met: dict[int, object] = {}
        while pending:
            if id(value := pending.pop()) not in met:
                met[id(value)] = value
                pending += self._note(value)

    def _note(self, value: object) -> Iterable[object]:
        """Notes how to restore `value`, and gives what it holds."""
        kind = type(value)
        if issubclass(kind, dict | set | list | collections.deque):
            return self._note_container(value)
        if issubclass(kind, _WRAPPERS):
            return gc.get_referents(value)
        if kind is CompiledFunction:
            return [vars(value)["_function"]]
        if kind is types.FunctionType:
            return self._note_function(value)  # type: ignore[arg-type]
        if issubclass(kind, torch.Tensor):
            return self._note_tensor(value)  # type: ignore[arg-type]
        if kind is torch.Generator:
            self.undo.append(functools.partial(value.set_state, value.get_state()))  # type: ignore[attr-defined]
        elif type(value) is np.ndarray and value.flags.writeable and value.nbytes < _LARGEST_COPY:
            self.undo.append(functools.partial(np.copyto, value, value.copy()))
        return [vars(value)] if _is_plain_object(kind) else []

    def _note_container(self, container: object) -> list[object]:
        def members() -> list[object]:
            if isinstance(container, dict):
                return [part for pair in dict.items(container) for part in pair]
            return list(container)  # type: ignore[call-overload]

        def restore() -> None:
            if list(map(id, members())) == list(map(id, before)):
                return
            container.clear()  # type: ignore[attr-defined]
            if isinstance(container, dict):
                for key, value in zip(before[::2], before[1::2], strict=True):
                    container[key] = value
            else:
                fill = "extend" if isinstance(container, _SEQUENCES) else "update"
                getattr(container, fill)(before)

        before = members()
        self.undo.append(restore)
        return before

    def _note_function(self, function: types.FunctionType) -> list[object]:
        found: list[object] = [function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty one
                found.append(cell.cell_contents)
                self.undo.append(functools.partial(setattr, cell, "cell_contents", found[-1]))
        if function.__code__.co_filename.startswith(LIBRARY_PATHS):
            return found
        namespace = function.__globals__
        named = {n: namespace[n] for n in _names_in(function.__code__) if n in namespace}
        self.undo.append(functools.partial(namespace.update, named))
        return [*found, *named.values()]

    def _note_tensor(self, tensor: torch.Tensor) -> list[object]:
        self.tensors.append(tensor)
        if tensor.layout != torch.strided or tensor.is_inference() or tensor.is_nested:
            return []
        grad, version = tensor.grad if tensor.is_leaf else None, version_of(tensor)
        copy = tensor.detach().clone() if tensor.is_cpu and tensor.nbytes < _LARGEST_COPY else None
        data = tensor.data

        def restore() -> None:
            if tensor.untyped_storage() is not data.untyped_storage():
                tensor.data = data
            if copy is not None and version_of(tensor) != version:
                tensor.copy_(copy)
            if tensor.is_leaf:
                tensor.grad = grad
            set_versions((tensor,), (version,))

        self.undo.append(restore)
        return [grad]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _is_plain_object(kind: type) -> bool:
    """An iterator, a file or a thread has state elsewhere too, so half of it must not go back."""
    if not kind.__dictoffset__ or issubclass(kind, type | types.ModuleType | Iterator):
        return False
    package = str(kind.__module__).partition(".")[0]
    if package == "torch_weft":
        return issubclass(kind, rng.Generator | rng.Stream)
    return kind.__name__ in _NAMESPACES or package not in sys.stdlib_module_names
