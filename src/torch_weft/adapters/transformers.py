"""Runs Hugging Face's `Trainer` on the device: call `install()` before `TrainingArguments`."""

import functools
import os
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, training_args

from torch_weft.device import module
from torch_weft.device.tensors import DEVICE


@functools.cache
def install() -> None:
    """Choose the device, allow `bf16=True`, and put the device's random state in checkpoints."""
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(DEVICE)
    vars(training_args).update(is_torch_bf16_gpu_available=module.is_bf16_supported)
    trainer: Any = Trainer
    save, load = trainer._save_rng_state, trainer._load_rng_state

    def state_file(self: Any, folder: str) -> Path:
        return Path(folder) / f"rng_state_weft_{self.args.process_index}.pth"

    def save_rng_state(self: Any, folder: str) -> None:
        save(self, folder)
        torch.save(module.get_rng_state(), state_file(self, folder))

    def load_rng_state(self: Any, folder: str | None) -> None:
        load(self, folder)
        if folder is not None and state_file(self, folder).exists():
            module.set_rng_state(torch.load(state_file(self, folder), weights_only=True))

    trainer._save_rng_state, trainer._load_rng_state = save_rng_state, load_rng_state
