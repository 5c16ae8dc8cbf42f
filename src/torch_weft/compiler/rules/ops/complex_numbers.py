"""Making complex numbers and taking them apart. `real`, `imag` and `conj` are views."""

import math

import torch

from torch_weft.compiler.rules.axes import apart
from torch_weft.compiler.rules.dtypes import Array, is_complex
from torch_weft.compiler.rules.elementwise import elementwise
from torch_weft.compiler.rules.ops.transcendental import atan2
from torch_weft.compiler.rules.table import aten, composite, rule
from torch_weft.internals.lazy_jax import jnp, lax

elementwise(aten._conj_physical)(lambda x: jnp.conj(x))


@composite(aten.conj_physical.out)
def conj_physical_into(x: torch.Tensor, *, out: torch.Tensor) -> torch.Tensor:
    """Its functional form is an implicit composite, so this one is not derived."""
    return aten._conj_physical.out(x, out=out)


@composite(aten.conj_physical_.default)
def conj_physical_(x: torch.Tensor) -> torch.Tensor:
    return x.copy_(torch.conj_physical(x))


@rule(aten.complex.default, axes=apart)
def from_parts(real: Array, imag: Array) -> Array:
    return lax.complex(*jnp.broadcast_arrays(real, imag))


@rule(aten.polar.default, axes=apart)
def polar(radius: Array, angle: Array) -> Array:
    return from_parts(radius * lax.cos(angle), radius * lax.sin(angle))


@elementwise(aten.angle)
def angle(x: Array) -> Array:
    if is_complex(x.dtype):
        return atan2(x.imag, x.real)
    return jnp.where(jnp.isnan(x), x, jnp.where(x < 0, math.pi, 0))
