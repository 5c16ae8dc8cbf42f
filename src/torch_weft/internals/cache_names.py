"""JAX's private names that the caches of programs need."""

from jax._src import util
from jax._src.lax import linalg

# jaxlib binds LAPACK's routines when it lowers a call to one, which a loaded program skips.
initialize_lapack = linalg.initialize_lapack
# Unlike `jax.clear_caches`, this leaves the user's own jitted functions their executables.
clear_traces = util.clear_all_caches
