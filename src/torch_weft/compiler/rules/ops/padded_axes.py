"""The rules of the operators that padding brings in."""

from collections.abc import Sequence

from torch_weft.compiler.rules.dtypes import Array
from torch_weft.compiler.rules.indices import along
from torch_weft.compiler.rules.table import rule
from torch_weft.internals.lazy_jax import jnp
from torch_weft.sizes import positions


@rule(positions.TRUE_POSITIONS, probe=False)
def true_positions(places: Array, sizes: Array, bounds: Sequence[int]) -> Array:
    return positions.renumbered(places, bounds, list(sizes), jnp.where)


@rule(positions.PADDED_POSITIONS, probe=False)
def padded_positions(places: Array, sizes: Array, bounds: Sequence[int]) -> Array:
    return positions.renumbered(places, list(sizes), bounds, jnp.where)


@rule(positions.TAKE, probe=False)
def take(x: Array, dim: int, places: Array) -> Array:
    return x.at[along(dim, places)].get(mode="clip")
