"""Adds the device to the fixed lists of safetensors and transformers, if and when they load."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torch_weft.dispatch.rng import default_generator
from torch_weft.dispatch.tensors import DEVICE
from torch_weft.dispatch.transfers import check_device


def _is_weft(device: Any) -> bool:
    return str(device).partition(":")[0] == DEVICE.type


def _wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a function, in the versions that have it. The replacement gets the original first."""

    def apply(replacement: Callable[..., Any]) -> None:
        if original := getattr(owner, name, None):

            @functools.wraps(original, updated=())
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return replacement(original, *args, **kwargs)

            setattr(owner, name, wrapper)

    return apply


def _adapt_safetensors(module: Any) -> None:
    @_wrap(module, "safe_open")
    def open_on_index(original: Any, *args: Any, **options: Any) -> Any:
        """It refuses the name, but takes an index to mean the accelerator."""
        if _is_weft(options.get("device")):
            check_device(torch.device(options["device"]))
            options["device"] = DEVICE.index
        return original(*args, **options)


def _adapt_hub_kernels(module: Any) -> None:
    @_wrap(module, "_kernels_kernelize")
    def keep_reference_layers(original: Any, *args: Any, **options: Any) -> Any:
        """`from_pretrained` and `train()` come here. A name is checked, and a device is not."""
        if _is_weft(options.get("device")):
            options["device"] = DEVICE
        return original(*args, **options)


def _adapt_training_arguments(module: Any) -> None:
    """Accelerate follows `torch.accelerator` to this device; the arguments would say the CPU."""
    choose = module.TrainingArguments.device.fget

    def device(arguments: Any) -> torch.device:
        chosen, state = choose(arguments), getattr(arguments, "distributed_state", None)
        return DEVICE if _is_weft(getattr(state, "device", None)) else chosen

    module.TrainingArguments.device = property(device)
    module.is_torch_bf16_gpu_available = lambda: True


def _adapt_trainer(module: Any) -> None:
    """Its checkpoints would leave out the device's random state."""

    def state_file(trainer: Any, folder: str) -> Path:
        return Path(folder) / f"rng_state_weft_{trainer.args.process_index}.pth"

    @_wrap(module.Trainer, "_save_rng_state")
    def save(original: Any, trainer: Any, folder: str) -> None:
        original(trainer, folder)
        if _is_weft(trainer.args.device):
            torch.save(default_generator.get_state(), state_file(trainer, folder))

    @_wrap(module.Trainer, "_load_rng_state")
    def load(original: Any, trainer: Any, folder: str | None) -> None:
        original(trainer, folder)
        if folder is not None and state_file(trainer, folder).exists():
            default_generator.set_state(torch.load(state_file(trainer, folder), weights_only=True))


_waiting = {
    "safetensors.torch": _adapt_safetensors,
    "transformers.integrations.hub_kernels": _adapt_hub_kernels,
    "transformers.training_args": _adapt_training_arguments,
    "transformers.trainer": _adapt_trainer,
}


class _AdaptOnImport:
    """Importing these modules here instead would take seconds."""

    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)

        @_wrap(spec and spec.loader, "exec_module")
        def execute(original: Any, module: Any) -> None:
            original(module)
            if adapt := _waiting.pop(module.__name__, None):
                adapt(module)

        return spec


def install() -> None:
    for name in _waiting.keys() & sys.modules.keys():
        _waiting.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _AdaptOnImport())
