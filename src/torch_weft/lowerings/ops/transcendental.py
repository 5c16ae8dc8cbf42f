"""Roots, exponentials, logarithms and trigonometry."""

import jax.numpy as jnp
from jax import lax

from torch_weft.lowerings.elementwise import elementwise
from torch_weft.lowerings.table import aten

elementwise(aten.sqrt)(lax.sqrt)
elementwise(aten.rsqrt)(lax.rsqrt)
elementwise(aten.exp)(lax.exp)
elementwise(aten.expm1)(lax.expm1)
elementwise(aten.log)(lax.log)
elementwise(aten.log1p)(lax.log1p)
elementwise(aten.sin)(lax.sin)
elementwise(aten.cos)(lax.cos)
elementwise(aten.tan)(lax.tan)
elementwise(aten.tanh)(lax.tanh)
elementwise(aten.erf)(lax.erf)
elementwise(aten.atan2)(jnp.arctan2)
