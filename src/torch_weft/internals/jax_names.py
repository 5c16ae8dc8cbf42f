"""JAX's private names."""

from typing import Any

import jax
from jax._src.lax.lax import _convert_element_type
from jax._src.lib import _jax

# `jax.dlpack` costs 190 microseconds in and 15 out; these cost 7 and 2.
import_dlpack: Any = _jax.dlpack_managed_tensor_to_buffer
export_dlpack: Any = _jax.buffer_to_dlpack_managed_tensor


def with_weak_type(array: jax.Array, weak: bool) -> jax.Array:
    """A weakly typed array promotes like a Python number. No public function sets that bit."""
    return _convert_element_type(array, array.dtype, weak_type=weak)
