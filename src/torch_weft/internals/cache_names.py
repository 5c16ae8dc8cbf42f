"""JAX's private names that the caches of programs need."""

from jax._src import pjit, util
from jax._src.lax import linalg

# jaxlib binds LAPACK's routines when it lowers a call to one, which a loaded program skips.
initialize_lapack = linalg.initialize_lapack
_clear_python_caches = util.clear_all_caches
_traced_signatures = getattr(pjit, "_seen_qdds", {})  # jax 0.10 has it, and never empties it


def clear_traces() -> None:
    """Unlike `jax.clear_caches`, this leaves the user's own jitted functions their executables."""
    _clear_python_caches()
    _traced_signatures.clear()
