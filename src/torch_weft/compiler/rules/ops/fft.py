"""Fourier transforms. `torch.fft`, `stft` and `istft` all come down to these three."""

from collections.abc import Callable, Sequence

import torch

from torch_weft.compiler.rules.axes import not_along_dim
from torch_weft.compiler.rules.dtypes import Array
from torch_weft.compiler.rules.table import aten, rule
from torch_weft.internals.lazy_jax import jnp
from torch_weft.internals.torch_names import OpOverload

Dims = Sequence[int]

_MAX_DIMS_AT_ONCE = 3  # XLA's limit
# ATen's `normalization` is 0, 1 or 2: divide by 1, by the root of the size, or by the size.
# JAX names the same scalings by the direction that divides by the size.
_FORWARD_NORMS = ("backward", "ortho", "forward")
_INVERSE_NORMS = ("forward", "ortho", "backward")


def _memory_order(tensor: torch.Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=lambda d: (-tensor.stride()[d], -tensor.shape[d]))


def _in_cpu_order(op: OpOverload) -> Callable[..., torch.Tensor]:
    """The meta kernels have cuFFT's strides, or fail, so ask the CPU kernel about a miniature."""

    def infer(x: torch.Tensor, dims: Dims, normalization: int, last: int) -> torch.Tensor:
        shape = list(x.shape)
        if op is aten._fft_c2r.default:
            shape[dims[-1]] = last
        elif op is aten._fft_r2c.default and last:
            shape[dims[-1]] = shape[dims[-1]] // 2 + 1
        sizes = [min(size, 2) for size in x.shape]
        miniature = torch.empty_permuted(sizes, _memory_order(x), dtype=x.dtype, device="cpu")
        last = min(last, 2) if op is aten._fft_c2r.default else last
        result = op(miniature.zero_(), dims, normalization, last)
        return torch.empty_permuted(shape, _memory_order(result), dtype=result.dtype, device="meta")

    return infer


@rule(aten._fft_c2c, infer=_in_cpu_order(aten._fft_c2c.default), axes=not_along_dim)
def complex_to_complex(x: Array, dims: Dims, normalization: int, forward: bool) -> Array:
    transform = jnp.fft.fftn if forward else jnp.fft.ifftn
    norm = (_FORWARD_NORMS if forward else _INVERSE_NORMS)[normalization]
    for start in range(0, len(dims), _MAX_DIMS_AT_ONCE):
        x = transform(x, axes=dims[start : start + _MAX_DIMS_AT_ONCE], norm=norm)
    return x


@rule(aten._fft_r2c, infer=_in_cpu_order(aten._fft_r2c.default), axes=not_along_dim)
def real_to_complex(x: Array, dims: Dims, normalization: int, onesided: bool) -> Array:
    if not onesided:
        return complex_to_complex(x, dims, normalization, forward=True)
    x = jnp.fft.rfftn(x, axes=dims[-_MAX_DIMS_AT_ONCE:], norm=_FORWARD_NORMS[normalization])
    return complex_to_complex(x, dims[:-_MAX_DIMS_AT_ONCE], normalization, forward=True)


# A probe that shrinks `x` but not `size` would have the kernel read past its end.
@rule(aten._fft_c2r, infer=_in_cpu_order(aten._fft_c2r.default), probe=False, axes=not_along_dim)
def complex_to_real(x: Array, dims: Dims, normalization: int, size: int) -> Array:
    x = complex_to_complex(x, dims[:-1], normalization, forward=False)
    return jnp.fft.irfft(x, size, axis=dims[-1], norm=_INVERSE_NORMS[normalization])
