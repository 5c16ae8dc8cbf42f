"""Guards the operators whose generic kernel reads a tensor's memory without checking its device.

On a fake address they would segfault.
"""

import functools
from typing import NoReturn

import torch

from torch_weft.internals.torch_names import overloads
from torch_weft.patches import registry

_CPU_ONLY = """
    _saturate_weight_to_fp16 _sobol_engine_draw _sobol_engine_ff_ _sobol_engine_initialize_state_
    _sobol_engine_scramble_ choose_qparams_optimized fbgemm_linear_fp16_weight
    fbgemm_linear_fp16_weight_fp32_activation fbgemm_linear_int8_weight
    fbgemm_linear_int8_weight_fp32_activation fbgemm_linear_quantize_weight
    fbgemm_pack_gemm_matrix_fp16 fbgemm_pack_quantized_matrix
"""


def _refuse(name: str, *args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(f"{name} works on CPU tensors only, and got one on weft")


@registry.change(
    "torch.ops.aten: the operators of FBGEMM and Sobol sequences, and `choose_qparams_optimized`",
    "They would read a weft tensor's address as host memory, and segfault. Now they raise.",
)
def _refuse_cpu_only() -> None:
    for name in _CPU_ONLY.split():
        for op in overloads(getattr(torch.ops.aten, name)):
            registry.set_kernel(op, registry.DEVICE_KEYS, functools.partial(_refuse, name))


@registry.override(
    "_reshape_from_tensor", registry.DEVICE_KEYS, "It would read the shape through a raw pointer."
)
def _reshape_from_tensor(tensor: torch.Tensor, shape: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(shape.tolist())
