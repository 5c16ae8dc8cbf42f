"""Operators that read at the positions in an index tensor."""

from torch_weft.compiler.rules.axes import PaddedCall, Results, for_reading, refuse_unequal
from torch_weft.compiler.rules.dtypes import Array, ArrayType
from torch_weft.compiler.rules.indices import along, read_at, require_in_bounds
from torch_weft.compiler.rules.table import aten, rule
from torch_weft.internals.lazy_jax import jnp, lax


def _gather_axes(node: PaddedCall) -> Results:
    x, dim, index = node.x, node["dim"], node["index"]
    refuse_unequal(x, index, but=dim)
    return node.run(index=for_reading(node, x, dim, index))


@rule(aten.gather.default, can_fail=True, axes=_gather_axes)
def gather(x: Array, dim: int, index: Array, *, sparse_grad: bool, out: ArrayType) -> Array:
    if not index.size:
        return index
    x, index = jnp.atleast_1d(x, index)
    dim %= x.ndim
    require_in_bounds(index, dim, x.shape[dim], RuntimeError)
    if not x.size:
        return jnp.zeros(out.shape)
    covered = [x.shape[dim] if d == dim else size for d, size in enumerate(index.shape)]
    x = lax.slice(x, [0] * x.ndim, covered)
    return jnp.take_along_axis(x, index, dim, mode="clip").reshape(out.shape)


@rule(
    aten.index_select.default,
    can_fail=True,
    axes=lambda node: node.run(index=for_reading(node, node.x, node["dim"], node["index"])),
)
def index_select(x: Array, dim: int, index: Array, *, out: ArrayType) -> Array:
    x = jnp.atleast_1d(x)
    dim %= x.ndim
    # The CPU has a kernel of its own for dimension 1, which raises another type.
    require_in_bounds(index, dim, x.shape[dim], RuntimeError if dim == 1 else IndexError)
    return read_at(x, along(dim, index.ravel()), out)


@rule(aten.take.default, can_fail=True)
def take(x: Array, index: Array, *, out: ArrayType) -> Array:
    require_in_bounds(index, 0, x.size, wraps=True)
    return read_at(x.ravel(), (index,), out)
