"""Reflection and replication padding."""

import functools
from collections.abc import Sequence

from torch_weft.compiler.rules.axes import batched
from torch_weft.compiler.rules.dtypes import Array, widen
from torch_weft.compiler.rules.table import aten, rule
from torch_weft.compiler.rules.windows import pull_back
from torch_weft.internals.lazy_jax import jnp, lax


def _pad(mode: str, x: Array, padding: Sequence[int]) -> Array:
    """A negative margin crops, but only after the other side has been filled."""
    pairs = list(zip(padding[::2], padding[1::2], strict=True))
    margins = [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]
    x = jnp.pad(x, [(max(low, 0), max(high, 0)) for low, high in margins], mode)
    crops = [(min(low, 0), min(high, 0), 0) for low, high in margins]
    return lax.pad(x, jnp.zeros((), x.dtype), crops)


def _pad_backward(mode: str, grad: Array, x: Array, padding: Sequence[int]) -> Array:
    return pull_back(lambda x: _pad(mode, x, padding), x.shape, widen(grad))


for _name, _mode in (("reflection", "reflect"), ("replication", "edge")):
    for _rank in (1, 2, 3):
        _op = f"{_name}_pad{_rank}d"
        rule(getattr(aten, _op), axes=batched())(functools.partial(_pad, _mode))
        rule(getattr(aten, f"{_op}_backward"), axes=batched())(
            functools.partial(_pad_backward, _mode)
        )
