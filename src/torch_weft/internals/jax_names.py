"""JAX's private names."""

import functools
from typing import Any

import jax
import numpy as np
from jax._src import config, sharding_impls
from jax._src.lax.lax import _convert_element_type
from jax._src.lib import _jax, _profiler

# The public `jax.dlpack` and `jax.device_put` cost about eight times as much as these.
export_dlpack: Any = _jax.buffer_to_dlpack_managed_tensor
_device_put: Any = _jax.batched_device_put
_COPY_NOW = _jax.HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL
_array_type = functools.lru_cache(maxsize=256)(jax.core.ShapedArray)
release_uploaded_sources = _jax.collect_garbage  # those that XLA has finished with
single_device_sharding = sharding_impls.SingleDeviceSharding  # jax 0.12 deprecates the public name
# Within it, a lowered operation names at most this many of the lines that made it.
traceback_limit = config.traceback_in_locations_limit
full_tracebacks = config.include_full_tracebacks_in_locations  # or else one line, despite the limit
ProfilerSession: Any = _profiler.ProfilerSession  # `jax.profiler` can only write a trace to files


def upload(source: np.ndarray, device: jax.Device, sharding: jax.sharding.Sharding) -> jax.Array:
    """On the CPU platform, the array shares the source's memory if that is aligned."""
    array_type = _array_type(source.shape, source.dtype)
    return _device_put(array_type, sharding, [source], [device], enable_x64=True)


def upload_copy(
    source: np.ndarray, device: jax.Device, sharding: jax.sharding.Sharding
) -> jax.Array:
    """In XLA's own memory, by the time that this returns."""
    array_type = _array_type(source.shape, source.dtype)
    return _device_put(array_type, sharding, [source], [device], True, True, _COPY_NOW, True)


def with_weak_type(array: jax.Array, weak: bool) -> jax.Array:
    """A weakly typed array promotes like a Python number. No public function sets that bit."""
    return _convert_element_type(array, array.dtype, weak_type=weak)
