"""Differentiates work that is one node forward and one backward."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_weft.dispatch.bodies import gradients_with_history, is_plain
from torch_weft.dispatch.tensors import DEVICE_TYPE
from torch_weft.internals.capture_names import is_intercepted

Tensors = Sequence[Any]  # any of which may be None


class Fused(NamedTuple):
    forward: Callable[..., Tensors]  # (*operands) -> the results
    backward: Callable[..., Tensors]  # (*their gradients, *the results, *operands) -> gradients
    formula: Callable[..., Tensors]  # `forward` in operators that have second derivatives
    differentiable: int  # how many of the first results

    def __call__(self, *operands: torch.Tensor | None) -> Tensors:
        if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands):
            return _Node.apply(self, *operands)
        return self.forward(*operands)

    def by_formula(self, *operands: torch.Tensor | None) -> Tensors:
        """The differentiable results."""
        with torch.autocast(DEVICE_TYPE, enabled=False):
            return self.formula(*operands)[: self.differentiable]


def can_fuse(*operands: torch.Tensor | None) -> bool:
    """Transforms, tracers and subclasses know only PyTorch's own operators."""
    return not is_intercepted() and all(x is None or is_plain(x) for x in operands)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fused: Fused, *operands: torch.Tensor | None) -> tuple[Any, ...]:
        results = fused.forward(*operands)
        ctx.fused = fused
        ctx.save_for_backward(*results, *operands)
        # Copies, since the user may write to what PyTorch's own formula would not have saved.
        shown = tuple(result.clone() for result in results)
        ctx.mark_non_differentiable(*shown[fused.differentiable :])
        return shown

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        fused, saved, needed = ctx.fused, ctx.saved_tensors, ctx.needs_input_grad[1:]
        operands, given = saved[len(given) :], given[: fused.differentiable]
        if torch.is_grad_enabled():
            found: Tensors = gradients_with_history(fused.by_formula, operands, given)
        else:
            found = fused.backward(*given, *saved)
        return None, *(found[index] if need else None for index, need in enumerate(needed))
