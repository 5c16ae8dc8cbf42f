"""The TPU. PyTorch has no kernels for its memory, so every value crosses the host."""

from torch_weft.platforms.base import Platform


class Tpu(Platform):
    name = extra = "tpu"
