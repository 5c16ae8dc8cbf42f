"""Autograd history that crosses the edge of a step. A replay neither follows it nor extends it."""

import contextlib
from collections.abc import Iterator

import torch

from torch_weft.internals.capture_names import base_of, read_saved_values
from torch_weft.replay.nests import Unreplayable


class HistoryWatch:
    """Over the tensors that a step starts from."""

    def __init__(self, sources: list[torch.Tensor]) -> None:
        self._sources = sources
        self._before = [(tensor.requires_grad, _node_of(tensor)) for tensor in sources]
        self._was_followed = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for node in filter(None, (tensor.grad_fn for tensor in self._sources)):
                hooks.enter_context(node.register_prehook(self._on_backward))
            yield

    def _on_backward(self, _: object) -> None:
        self._was_followed = True

    def check_sources(self) -> None:
        if self._was_followed:
            raise Unreplayable("its backward pass reaches work that was done before the call")
        for tensor, (requires_grad, node) in zip(self._sources, self._before, strict=True):
            if tensor.requires_grad != requires_grad:
                raise Unreplayable("it changes whether a tensor requires a gradient")
            if _node_of(tensor) is not node:
                raise Unreplayable("it writes to a tensor whose history autograd still needs")

    def without_history(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.grad_fn is None or any(tensor is source for source in self._sources):
            return tensor
        if _can_backpropagate(tensor):
            raise Unreplayable(
                "its result needs autograd afterwards; compile the whole step with its backward "
                "pass, or call it under torch.no_grad(), or use torch.compile(backend='weft')"
            )
        return tensor.detach()


def _node_of(tensor: torch.Tensor) -> object:
    """A view gets a new node whenever its base is written to, even without autograd."""
    base = base_of(tensor)
    return (tensor if base is None else base).grad_fn


def _can_backpropagate(tensor: torch.Tensor) -> bool:
    """False if a backward pass has freed part of the tensor's history."""
    nodes, seen = [tensor.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        try:
            read_saved_values(node)
        except RuntimeError:
            return False
        nodes += [parent for parent, _ in node.next_functions]
    return True
