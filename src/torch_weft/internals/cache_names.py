"""JAX's private names that loading a program from disk needs."""

from jax._src.lax import linalg

# jaxlib binds LAPACK's routines when it lowers a call to one, which a loaded program skips.
initialize_lapack = linalg.initialize_lapack
