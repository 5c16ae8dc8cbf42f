"""Makes activation checkpointing save memory.

In one program XLA would merge a recomputation with the forward pass that it repeats, or run it
early, and so keep every activation. On the CPU an optimization barrier does not stop that. A fence
on its inputs makes it wait for the gradients.
"""

from collections.abc import Callable, Sequence
from typing import TypeGuard

import torch
import torch.utils.checkpoint

from torch_weft.compiler.rules.axes import apart
from torch_weft.compiler.rules.dtypes import Array
from torch_weft.compiler.rules.table import rule
from torch_weft.dispatch.signatures import CALLS
from torch_weft.dispatch.tensors import cell_of, find_cell, is_weft, tensor_over
from torch_weft.graph.layout import Layout
from torch_weft.graph.nodes import Call, Hole
from torch_weft.graph.tape import Cell
from torch_weft.internals.ecosystem_names import has_storage
from torch_weft.internals.lazy_jax import jnp, lax
from torch_weft.internals.torch_names import restride
from torch_weft.patches import registry
from torch_weft.scheduling.session import session

_library = torch.library.Library("weft_checkpoint", "DEF")
_library.define("fence(Tensor value, Tensor[] after) -> Tensor")
_library.impl("fence", lambda value, after: value.clone(), "CompositeExplicitAutograd")
_FENCE = torch.ops.weft_checkpoint.fence.default


def _fence(value: Array, after: Sequence[Array]) -> Array:
    value, _ = lax.optimization_barrier((value, after))
    # XLA's CPU compiler drops barriers before it merges. It cannot prove this condition true.
    firsts = [array.ravel()[0].real.astype(jnp.float32) for array in after]
    always = jnp.stack([(first > 0) | ~(first >= 1) for first in firsts]).all()
    return lax.select(always, value, jnp.zeros_like(value))


def _fence_call(value: Layout, after: Sequence[Layout]) -> Call:
    key = (_FENCE, value, *after)
    holes = (Hole.TENSOR, [Hole.TENSOR] * len(after))
    return CALLS.find(key) or CALLS.add(key, Call(_FENCE, (value, *after), (value,), holes))


def _behind_fence(tensor: torch.Tensor, gradients: Sequence[Cell]) -> torch.Tensor:
    """Written straight to the tape: selective checkpointing must not see an extra operator."""
    cell = cell_of(tensor)
    call = _fence_call(cell.layout, [gradient.layout for gradient in gradients])
    storage = tensor_over(session.record(call, (cell, *gradients)), cell.layout)
    alias = restride(storage, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
    return alias.requires_grad_(tensor.requires_grad)


def _can_fence(value: object) -> TypeGuard[torch.Tensor]:
    """Floating point only, so that no index or length becomes pending again."""
    return (
        type(value) is torch.Tensor
        and is_weft(value)
        and has_storage(value)
        and value.is_floating_point()
        and not value.is_neg()
        and value.numel() > 0
        and find_cell(value) is not None
        and cell_of(value).layout.dtype == value.dtype
    )


def _fenced(values: Sequence[object]) -> tuple[object, ...]:
    """`values`, whose tensors now wait for all that the backward pass made since the last fence."""
    with session.lock:
        if not (gradients := session.new_gradients()):
            return tuple(values)
        tensors = {id(value): value for value in values if _can_fence(value)}
        fenced = {key: _behind_fence(tensor, gradients) for key, tensor in tensors.items()}
        session.mark_gradients()
        return tuple(fenced.get(id(value), value) for value in values)


def _with_fenced_inputs(function: Callable[..., object]) -> Callable[..., object]:
    def recompute(*args: object, **kwargs: object) -> object:
        values = _fenced((*args, *kwargs.values()))
        return function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    return recompute


_REASON = "XLA would merge the recomputation with the forward pass, and so keep every activation."
_PREPARE = "torch.utils.checkpoint._checkpoint_without_reentrant_generator"


@registry.wrap("torch.utils.checkpoint.detach_variable", _REASON)
def _detach_fenced(detach: registry.Original, inputs: object) -> object:
    """The reentrant variant passes its inputs through this."""
    return detach(_fenced(inputs) if isinstance(inputs, tuple) else inputs)


def _prepare_fenced(
    prepare: registry.Original, function: registry.Original, /, *args: object, **kwargs: object
) -> object:
    """The other variant keeps this function for the recomputation alone."""
    return prepare(_with_fenced_inputs(function), *args, **kwargs)


registry.wrap(_PREPARE, _REASON, before="2.14")(_prepare_fenced)
registry.wrap(f"{_PREPARE}_impl", _REASON, since="2.14")(_prepare_fenced)


def install() -> None:
    # Only now, since the operator needs no kernel of the usual kind.
    rule(_FENCE, axes=apart)(_fence)
    registry.apply(__name__)
