"""Lets `GradScaler.step` skip a step without asking the host whether there was an overflow.

The optimizer always steps, and then the device keeps either the new values or the old. Where that
would not be the same as skipping, the scaler reads its flag on the host, as it does with CUDA.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch.optim import SGD, Adafactor, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from torch_weft.device.tensor_scalars import TensorScalars, settings_for
from torch_weft.dispatch.tensors import DEVICE, is_weft
from torch_weft.patches import registry
from torch_weft.patches.registry import Original


def _updated(optimizer: Optimizer) -> Iterator[tuple[dict[str, object], torch.Tensor]]:
    for group in optimizer.param_groups:
        yield from ((group, p) for p in group["params"] if p.grad is not None)


def _is_observed(optimizer: Optimizer) -> bool:
    """Hooks would see a step that is to be skipped. A framework may wrap `step` to see that."""
    if "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        return True
    hooks = [*optimizer._optimizer_step_pre_hooks.values(), *_global_optimizer_pre_hooks.values()]
    hooks += [
        *optimizer._optimizer_step_post_hooks.values(),
        *_global_optimizer_post_hooks.values(),
    ]
    return not all(str(getattr(hook, "__module__", "")).startswith("torch_weft.") for hook in hooks)


def _can_undo_step(optimizer: Optimizer) -> bool:
    """True if a step changes nothing but tensors that exist now, and can be on the device."""
    if not type(optimizer).__module__.startswith("torch.optim."):
        return False
    if isinstance(optimizer, Adafactor) or _is_observed(optimizer):  # it reads norms on the host
        return False
    for group, parameter in _updated(optimizer):
        state = optimizer.state.get(parameter, {})
        is_stateless = isinstance(optimizer, SGD) and not group["momentum"]
        is_dense = parameter.grad.layout == torch.strided  # type: ignore[union-attr]
        if not (is_weft(parameter) and is_dense and (state or is_stateless)):
            return False
        if not all(isinstance(value, torch.Tensor) for value in state.values()):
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


def _step_unless(overflowed: torch.Tensor, optimizer: Optimizer) -> object:
    tensors = _gather_on_device(optimizer)
    before = [tensor.clone() for tensor in tensors]

    def undo(*_: object) -> None:
        on_device.close()
        with torch.no_grad():
            for tensor, old in zip(tensors, before, strict=True):
                tensor.copy_(torch.where(overflowed, old, tensor))

    settings, groups = settings_for(optimizer), optimizer.param_groups
    own = [(group, key, group[key]) for group in groups for key in settings if key in group]
    try:
        for group, key, _ in own:
            group[key] = settings[key]
        # As a hook, it precedes the step's cut.
        with optimizer.register_step_post_hook(undo), contextlib.ExitStack() as on_device:
            on_device.enter_context(TensorScalars(defers_items=True))
            return optimizer.step()
    finally:
        for group, key, value in own:
            group[key] = value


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
    if not (args or kwargs) and _can_undo_step(optimizer):  # a closure would see the step too
        return _step_unless(flags[DEVICE] != 0, optimizer)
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
