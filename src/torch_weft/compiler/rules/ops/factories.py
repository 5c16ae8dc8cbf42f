"""Operators that fill, copy or convert a tensor, or make one from nothing."""

import math
from collections.abc import Callable

import numpy as np
import torch

from torch_weft.compiler.rules.arguments import refuse_what_cpu_refuses
from torch_weft.compiler.rules.axes import PaddedCall, Results, apart
from torch_weft.compiler.rules.dtypes import Array, ArrayType, DType, Number, cast, is_complex
from torch_weft.compiler.rules.elementwise import divide
from torch_weft.compiler.rules.table import ALL, aten, composite, rule
from torch_weft.internals.lazy_jax import jnp, lax
from torch_weft.internals.torch_names import OpOverload, plain_kernels


@rule(aten.fill, varying=("value",), overwrites=True, axes=apart)
def fill(x: Array, value: Array | Number) -> Array:
    return jnp.broadcast_to(cast(value, x.dtype), x.shape)


@composite(aten.scalar_tensor.default)
def scalar_tensor(
    value: Number, *, dtype: torch.dtype | None, device: torch.device | None, **_: object
) -> torch.Tensor:
    """As in `where(mask, x, -1e9)`. What `fill_` refuses as too large, the CPU may take as inf."""
    if dtype in (torch.float16, torch.bfloat16):
        with plain_kernels():
            value = torch.scalar_tensor(value, dtype=dtype, device="cpu").item()
    return torch.empty((), dtype=dtype, device=device).fill_(value)


@rule(aten.zero, overwrites=True, axes=apart)
def zero(x: Array) -> Array:
    return jnp.zeros_like(x)


@rule(aten.copy.default, overwrites=True, axes=apart)
def copy(x: Array, source: Array) -> Array:
    return jnp.broadcast_to(cast(source, x.dtype), x.shape)


@rule(aten.clone, aten._to_copy, is_pointwise=True)
def convert(x: Array) -> Array:
    return x  # every result is cast to its recorded dtype


def _infer_count(end: Number, *, dtype: torch.dtype | None = None, **_: object) -> torch.Tensor:
    _check_range(0, end, 1)
    dtype = torch.arange(type(end)(0), dtype=dtype, device="cpu").dtype
    length = int(end) if dtype == torch.int64 else math.ceil(end)
    return torch.empty(length, dtype=dtype, device="meta")


@rule(
    aten.arange.default,
    infer=_infer_count,
    axes=lambda node: node.run(end=node.bounds(node.shapes[0])[0]),
)
def count_up(end: Number, *, out: ArrayType) -> Array:
    return lax.iota(np.int32 if out.size < 1 << 31 else np.int64, out.size)


@composite(aten.arange.start, aten.arange.start_step)
def arange(
    start: Number,
    end: Number,
    step: Number = 1,
    *,
    dtype: torch.dtype | None,
    device: torch.device | None,
    **_: object,
) -> torch.Tensor:
    """A count and some arithmetic, so that only the length is part of the program."""
    if dtype is None:
        is_whole = all(isinstance(number, int) for number in (start, end, step))
        dtype = torch.int64 if is_whole else torch.get_default_dtype()
    refuse_what_cpu_refuses(aten.arange.default, None, 1, dtype=dtype)
    _check_range(start, end, step)
    if dtype == torch.int64:
        start, end, step = int(start), int(end), int(step)
        if not step:
            raise ValueError("step must be nonzero")
        length = len(range(start, end, step))
    else:
        length = math.ceil((end - start) / step)
    if (start, step) == (0, 1):
        return torch.arange(length, dtype=dtype, device=device)
    return _progression(start, step, length, dtype, device)


@composite(aten.range.step)
def closed_range(
    start: Number,
    end: Number,
    step: Number,
    *,
    dtype: torch.dtype | None,
    device: torch.device | None,
    **_: object,
) -> torch.Tensor:
    dtype = dtype or torch.get_default_dtype()
    refuse_what_cpu_refuses(aten.range.step, None, 0, 1, 1, dtype=dtype)
    if not dtype.is_floating_point:
        start, end, step = int(start), int(end), int(step)
    _check_range(start, end, step)
    return _progression(start, step, int((end - start) / step + 1), dtype, device)


def _check_range(start: Number, end: Number, step: Number) -> None:
    if not (step > 0 or step < 0):
        raise RuntimeError("step must be nonzero")
    if not (math.isfinite(start) and math.isfinite(end)):
        raise RuntimeError(f"unsupported range: {start} -> {end}")
    if end < start if step > 0 else end > start:
        raise RuntimeError("upper bound and lower bound inconsistent with step sign")
    if (end - start) / step >= 1 << 63:
        raise RuntimeError("invalid size, possible overflow?")


def _progression(
    start: Number, step: Number, length: int, dtype: torch.dtype, device: torch.device | None
) -> torch.Tensor:
    exact = torch.float64 if dtype.is_floating_point else torch.int64
    if not dtype.is_floating_point:
        start, step = int(start), int(step)
    counts = torch.arange(length, dtype=exact, device=device)
    return ((counts if step == 1 else counts * step) + start).to(dtype)


def _evenly_spaced(start: Array, end: Array, steps: int) -> Array:
    """From the nearer end, so that both ends are exact."""
    if steps == 1:
        return start[None]
    index = lax.iota(start.real.dtype, steps)
    step = divide(end - start, steps - 1)
    return jnp.where(index < steps // 2, start + step * index, end - step * (steps - 1 - index))


def _ends(start: Number, end: Number, dtype: DType) -> tuple[Array, Array]:
    exact = np.complex128 if is_complex(dtype) else np.float64
    return cast(cast(start, dtype), exact), cast(cast(end, dtype), exact)


def _spacing_dtype(op: OpOverload) -> Callable[..., torch.Tensor]:
    """The CPU's dtype and errors, from a call with at most two steps."""

    def infer(
        start: Number,
        end: Number,
        steps: int,
        *base: float,
        dtype: torch.dtype | None = None,
        **_: object,
    ) -> torch.Tensor:
        sample = op(start, end, min(steps, 2), *base, dtype=dtype, device="cpu")
        return torch.empty(steps, dtype=sample.dtype, device="meta")

    return infer


@rule(aten.linspace.default, varying=(ALL,), infer=_spacing_dtype(aten.linspace.default))
def linspace(start: Number, end: Number, steps: int, *, out: ArrayType) -> Array:
    return _evenly_spaced(*_ends(start, end, out.dtype), steps)


@rule(aten.logspace.default, varying=(ALL,), infer=_spacing_dtype(aten.logspace.default))
def logspace(start: Number, end: Number, steps: int, base: Number, *, out: ArrayType) -> Array:
    exponents = _evenly_spaced(*_ends(start, end, out.dtype), steps)
    return jnp.power(cast(base, exponents.dtype), exponents)


def _eye_axes(node: PaddedCall) -> Results:
    rows, columns = node.bounds(node.shapes[0])
    return node.run(n=rows) if node.get("m") is None else node.run(n=rows, m=columns)


@rule(aten.eye.default, aten.eye.m, axes=_eye_axes)
def eye(*size: int, out: ArrayType) -> Array:
    return jnp.eye(out.shape[0], out.shape[1], dtype=bool)


def _triangle_indices(firsts: Array, lengths: Array, count: int) -> Array:
    """The coordinates of `lengths[row]` elements in each row, from column `firsts[row]` on."""
    if not count:
        return jnp.zeros((2, 0), np.int64)
    rows = jnp.repeat(jnp.arange(len(lengths)), lengths, total_repeat_length=count)
    shifts = firsts - (jnp.cumsum(lengths) - lengths)
    return jnp.stack([rows, jnp.arange(count) + shifts[rows]])


@rule(aten.tril_indices)
def tril_indices(rows: int, columns: int, offset: int, *, out: ArrayType) -> Array:
    lengths = jnp.clip(jnp.arange(rows) + offset + 1, 0, columns)
    return _triangle_indices(jnp.zeros_like(lengths), lengths, out.shape[1])


@rule(aten.triu_indices)
def triu_indices(rows: int, columns: int, offset: int, *, out: ArrayType) -> Array:
    firsts = jnp.clip(jnp.arange(rows) + offset, 0, columns)
    return _triangle_indices(firsts, columns - firsts, out.shape[1])


@composite(aten.kaiser_window.default, aten.kaiser_window.periodic, aten.kaiser_window.beta)
def kaiser_window(
    length: int,
    periodic: bool = True,
    beta: float = 12.0,
    *,
    dtype: torch.dtype | None,
    device: torch.device | None,
    **_: object,
) -> torch.Tensor:
    """The other windows are made of operators already."""
    refuse_what_cpu_refuses(aten.kaiser_window.default, None, min(length, 2), dtype=dtype)
    if length <= 1:
        return torch.ones(length, dtype=dtype, device=device)
    position = torch.arange(length, dtype=torch.float64, device=device)
    position = position / ((length - (not periodic)) / 2) - 1
    window = torch.i0(beta * (1 - position * position).abs().sqrt()) / float(np.i0(beta))
    return window.to(dtype or torch.get_default_dtype())
