"""QR factorization and Householder reflectors."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import lax

from torch_weft.lowerings.dtypes import Array
from torch_weft.lowerings.matrices import column_major, identity
from torch_weft.lowerings.table import aten, rule


@rule(aten.linalg_qr)
def qr(a: Array, mode: str, *, out: Any) -> tuple[Array | None, Array]:
    if mode == "r":
        return None, jnp.triu(geqrf(a)[0][..., : min(a.shape[-2:]), :])
    if not a.size:
        return identity(out[0].shape, a.dtype), a
    return lax.linalg.qr(a, full_matrices=mode == "complete")


def _infer_geqrf(a: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if a.ndim < 2:
        raise RuntimeError("torch.geqrf: input must have at least 2 dimensions.")
    return column_major(a), a.new_empty((*a.shape[:-2], min(a.shape[-2:])))


@rule(aten.geqrf, infer=_infer_geqrf)
def geqrf(a: Array) -> tuple[Array, Array]:
    if not a.size:
        return a, a
    transposed, scales = jnp.linalg.qr(a, mode="raw")
    return transposed.mT, scales


@rule(aten.linalg_householder_product)
def householder_product(reflectors: Array, scales: Array) -> Array:
    if not scales.size:
        return identity(reflectors.shape, reflectors.dtype)
    return lax.linalg.householder_product(reflectors, scales)


@rule(aten.ormqr)
def ormqr(reflectors: Array, scales: Array, other: Array, left: bool, transpose: bool) -> Array:
    if not (scales.size and other.size):
        return other
    used = reflectors[..., : scales.shape[-1]]
    return lax.linalg.ormqr(used, scales, other, left=left, transpose=transpose)
