"""Fits safetensors, Accelerate and transformers to the device, if and when they load."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from torch_weft.dispatch.rng import default_generator
from torch_weft.dispatch.tensors import DEVICE
from torch_weft.dispatch.transfers import check_device
from torch_weft.patches import registry
from torch_weft.patches.registry import Original

if TYPE_CHECKING:
    from transformers import Trainer, TrainingArguments


def _is_weft(device: object) -> bool:
    return str(device).partition(":")[0] == DEVICE.type


@registry.wrap(
    "safetensors.torch.safe_open",
    "It refuses the device's name, but takes an index to mean the accelerator.",
    when="import safetensors.torch",
    if_present=True,
)
def _open_on_index(original: Original, /, *args: object, **options: object) -> object:
    if _is_weft(options.get("device")):
        check_device(torch.device(str(options["device"])))
        options["device"] = DEVICE.index
    return original(*args, **options)


@registry.wrap(
    "transformers.integrations.hub_kernels._kernels_kernelize",
    "`from_pretrained` and `train()` come here. It refuses the device's name, but not the device.",
    when="import transformers.integrations.hub_kernels",
    if_present=True,
)
def _keep_reference_layers(original: Original, /, *args: object, **options: object) -> object:
    if _is_weft(options.get("device")):
        options["device"] = DEVICE
    return original(*args, **options)


@registry.replace(
    "accelerate.state.PartialState.default_device",
    "It does not follow `torch.accelerator`, and would pick a GPU, where `backward()` then fails.",
    when="import accelerate.state",
    before="1.16",
    if_present=True,
)
def _follow_accelerator(_: property) -> property:
    return property(lambda state: torch.device(DEVICE.type))


@registry.wrap(
    "accelerate.state.PartialState._prepare_backend",
    "It knows no backend for this device, so under torchrun each rank would train by itself.",
    when="import accelerate.state",
    if_present=True,
)
def _join_ranks(
    original: Original,
    state: Any,
    cpu: bool = False,
    sagemaker_dp: bool = False,
    backend: str | None = None,
) -> object:
    is_elsewhere = cpu or sagemaker_dp or not _is_weft(state.device or DEVICE)
    if is_elsewhere or int(os.environ.get("LOCAL_RANK", -1)) == -1:
        return original(state, cpu, sagemaker_dp, backend)
    state.device = DEVICE
    return backend or DEVICE.type, sys.modules["accelerate.state"].DistributedType.MULTI_GPU


@registry.replace(
    "transformers.training_args.TrainingArguments.device",
    "Accelerate follows `torch.accelerator` to this device, and the arguments would say the CPU.",
    when="import transformers.training_args",
    if_present=True,
)
def _follow_accelerate(original: property) -> property:
    def device(arguments: "TrainingArguments") -> torch.device:
        chosen, state = original.__get__(arguments), getattr(arguments, "distributed_state", None)
        return DEVICE if _is_weft(getattr(state, "device", None)) else chosen

    return property(device)


@registry.replace(
    "transformers.training_args.is_torch_bf16_gpu_available",
    "`bf16=True` is refused on a device that it does not know.",
    when="import transformers.training_args",
    if_present=True,
)
def _has_bfloat16(_: object) -> Callable[[], bool]:
    return lambda: True


@registry.wrap(
    "torch.cuda.default_stream",
    "An offloaded KV cache asks it for the stream of whatever device the model is on.",
    when="import transformers.cache_utils",
)
def _stream_of_any_device(original: Original, device: object = None) -> object:
    return torch.accelerator.current_stream() if _is_weft(device) else original(device)


def _state_file(trainer: "Trainer", folder: str) -> Path:
    return Path(folder) / f"rng_state_weft_{trainer.args.process_index}.pth"


@registry.wrap(
    "transformers.trainer.Trainer._save_rng_state",
    "A checkpoint would leave out the device's random state.",
    when="import transformers.trainer",
    if_present=True,
)
def _save_random_state(original: Original, trainer: "Trainer", folder: str) -> None:
    original(trainer, folder)
    if _is_weft(trainer.args.device):
        torch.save(default_generator.get_state(), _state_file(trainer, folder))


@registry.wrap(
    "transformers.trainer.Trainer._load_rng_state",
    "A resumed run would draw other random numbers.",
    when="import transformers.trainer",
    if_present=True,
)
def _load_random_state(original: Original, trainer: "Trainer", folder: str | None) -> None:
    original(trainer, folder)
    if folder is not None and _state_file(trainer, folder).exists():
        default_generator.set_state(torch.load(_state_file(trainer, folder), weights_only=True))
