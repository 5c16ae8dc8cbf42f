"""The TPU. PyTorch has no kernels for its memory, so every value crosses the host."""

from torch_weft.compiler.correctness.converted_constants import converted_constants
from torch_weft.platforms.base import Platform


class Tpu(Platform):
    name = extra = "tpu"
    plugins = ("libtpu",)
    primitive_passes = (converted_constants,)
    has_64_bits = False

    def fast_float32(self) -> tuple[bool, bool]:
        """Here it means bfloat16, far coarser than the TF32 that cuDNN's flag allows by default."""
        for_products, _ = super().fast_float32()
        return for_products, for_products
