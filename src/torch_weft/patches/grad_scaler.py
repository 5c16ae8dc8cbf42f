"""Lets `GradScaler.step` skip a step without asking the host whether there was an overflow.

The optimizer always steps, and then the device keeps either the new values or the old. Where that
would not be the same as skipping, the scaler reads its flag on the host, as it does with CUDA.
"""

from collections.abc import Iterator

import torch
from torch.optim import Optimizer

from torch_weft.dispatch.tensors import DEVICE, is_weft
from torch_weft.patches import registry
from torch_weft.patches.registry import Original
from torch_weft.types import Args, Kwargs


def _updated(optimizer: Optimizer) -> Iterator[tuple[dict[str, object], torch.Tensor]]:
    for group in optimizer.param_groups:
        yield from ((group, p) for p in group["params"] if p.grad is not None)


def _can_undo_step(optimizer: Optimizer) -> bool:
    """True if a step changes nothing but tensors that exist now, and can be on the device."""
    if not type(optimizer).__module__.startswith("torch.optim."):
        return False
    # Hooks would see a step that is to be skipped. Accelerate wraps `step` to find out the same.
    is_wrapped = "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")
    if is_wrapped or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return False
    for group, parameter in _updated(optimizer):
        state = optimizer.state.get(parameter, {})
        is_stateless = isinstance(optimizer, torch.optim.SGD) and not group["momentum"]
        is_dense = parameter.grad.layout == torch.strided  # type: ignore[union-attr]
        if not (is_weft(parameter) and is_dense and (state or is_stateless)):
            return False
        for value in state.values():
            if not isinstance(value, torch.Tensor) or not (is_weft(value) or "capturable" in group):
                return False
    return True


def _gather_on_device(optimizer: Optimizer) -> list[torch.Tensor]:
    """All that a step changes. The step counts move to the device for good."""
    tensors = []
    for _, parameter in _updated(optimizer):
        state = optimizer.state.get(parameter, {})
        state.update({name: value.to(DEVICE) for name, value in state.items()})
        tensors += [parameter.detach(), *state.values()]
    return tensors


def _step_unless(
    overflowed: torch.Tensor, optimizer: Optimizer, args: Args, kwargs: Kwargs
) -> object:
    tensors = _gather_on_device(optimizer)
    before = [tensor.clone() for tensor in tensors]

    @torch.no_grad()
    def undo(*_: object) -> None:
        for tensor, old in zip(tensors, before, strict=True):
            tensor.copy_(torch.where(overflowed, old, tensor))

    groups = [group for group in optimizer.param_groups if group.get("capturable") is False]
    try:
        for group in groups:
            group["capturable"] = True
        with optimizer.register_step_post_hook(undo):  # so that it precedes the step's cut
            return optimizer.step(*args, **kwargs)
    finally:
        for group in groups:
            group["capturable"] = False


@registry.wrap(
    "torch.amp.GradScaler._maybe_opt_step",
    "It reads the overflow flag on the host, which would split every step and prevent its replay.",
)
def _maybe_step(
    original: Original,
    scaler: torch.amp.GradScaler,
    optimizer: Optimizer,
    state: dict[str, dict[torch.device, torch.Tensor]],
    /,
    *args: object,
    **kwargs: object,
) -> object:
    flags = state["found_inf_per_device"]
    if flags.keys() != {DEVICE}:
        return original(scaler, optimizer, state, *args, **kwargs)
    if _can_undo_step(optimizer):
        return _step_unless(flags[DEVICE] != 0, optimizer, args, kwargs)
    result = original(scaler, optimizer, state, *args, **kwargs)
    if _can_undo_step(optimizer):  # the state exists now, and the next step may be recorded
        _gather_on_device(optimizer)
    return result


@registry.wrap(
    "torch.amp.GradScaler.update",
    "It replaces a table at every step, which `compile` would take for a change of state.",
)
def _update(
    original: Original, scaler: torch.amp.GradScaler, /, *args: object, **kwargs: object
) -> None:
    states = getattr(scaler, "_per_optimizer_states", None)
    original(scaler, *args, **kwargs)
    if states is not None and scaler._scale is not None and is_weft(scaler._scale):
        states.clear()
        scaler._per_optimizer_states = states
