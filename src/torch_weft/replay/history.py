"""Autograd history that crosses the edge of a step."""

import contextlib
from collections.abc import Container, Iterable, Iterator

import torch
from torch.autograd.graph import Node

from torch_weft.internals.capture_names import base_of, read_saved_values
from torch_weft.replay.nests import Unreplayable


class HistoryWatch:
    """Over the tensors that a step starts from. A replay cannot follow their history."""

    def __init__(self) -> None:
        self._before: dict[int, tuple[torch.Tensor, bool, object]] = {}
        self._hooks = contextlib.ExitStack()
        self._was_followed = False

    def add(self, tensor: torch.Tensor) -> None:
        self._before[id(tensor)] = (tensor, tensor.requires_grad, _node_of(tensor))
        if tensor.grad_fn is not None:
            self._hooks.enter_context(tensor.grad_fn.register_prehook(self._on_backward))

    def stop(self) -> None:
        self._hooks.close()

    def _on_backward(self, _: object) -> None:
        self._was_followed = True

    def check_sources(self) -> None:
        if self._was_followed:
            raise Unreplayable("its backward pass reaches work that was done before the call")
        for tensor, requires_grad, node in self._before.values():
            if tensor.requires_grad != requires_grad:
                raise Unreplayable("it changes whether a tensor requires a gradient")
            if _node_of(tensor) is not node:
                raise Unreplayable("it writes to a tensor whose history autograd still needs")

    def has_new_history(self, tensor: torch.Tensor) -> bool:
        return tensor.grad_fn is not None and id(tensor) not in self._before

    def needs_autograd(self, tensor: torch.Tensor) -> bool:
        """False if a backward pass has freed part of the tensor's history."""
        if not self.has_new_history(tensor):
            return False
        try:
            for node in nodes_behind([tensor.grad_fn]):
                read_saved_values(node)
        except RuntimeError:
            return False
        return True


def _node_of(tensor: torch.Tensor) -> object:
    """A view gets a new node whenever its base is written to, even without autograd."""
    base = base_of(tensor)
    return (tensor if base is None else base).grad_fn


def nodes_behind(roots: Iterable[Node | None], ends: Container[Node] = ()) -> Iterator[Node]:
    """Each node once, the roots and the ends included."""
    pending, seen = list(roots), set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        yield node
        if node not in ends:
            pending += [parent for parent, _ in node.next_functions]
