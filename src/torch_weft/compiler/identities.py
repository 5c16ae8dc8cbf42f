"""The intrinsics that change no value, and only tell XLA what it may not do."""

from jax import lax

from torch_weft.compiler.ir import Intrinsic
from torch_weft.compiler.rules import dtypes

# XLA fuses through it, but matches no pattern across it.
OPAQUE = Intrinsic("opaque", dtypes.opaque, is_identity=True)
# XLA has all of its operands in memory before it starts on any reader.
STORE = Intrinsic("store", lambda *arrays: lax.optimization_barrier(arrays), is_identity=True)
