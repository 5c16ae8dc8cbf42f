"""The modes and settings around a call that change what a step does."""

import operator

import torch

from torch_weft.dispatch.tensors import DEVICE_TYPE
from torch_weft.internals.capture_names import (
    ATTENTION_FLAGS,
    function_modes,
    has_saved_tensor_hooks,
    is_intercepted,
)
from torch_weft.runtime.backend import current_target
from torch_weft.runtime.options import options
from torch_weft.scheduling.session import session
from torch_weft.scheduling.tape_keeper import is_deterministic


def must_see_operators(is_pure: bool) -> bool:
    """A pure graph has no autograd inside, so it saves no tensor for a hook to see."""
    is_debugging = options.mode == "eager" or torch.is_anomaly_enabled()
    is_hooked = not is_pure and has_saved_tensor_hooks()
    # A replay would not have the bits of the calls before it.
    is_by_operator = is_debugging or is_deterministic()
    return is_by_operator or is_hooked or session.is_capturing or is_intercepted()


def ambient_settings() -> tuple[object, ...]:
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(DEVICE_TYPE) and torch.get_autocast_dtype(DEVICE_TYPE),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        current_target(),
        options.cpu_random,
        *map(operator.call, ATTENTION_FLAGS),
        *function_modes(),
    )
