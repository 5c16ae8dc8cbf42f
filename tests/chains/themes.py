"""What a chain is made of.

A compiler's faults need neighbours that one part of it handles together, and an even draw from the
whole vocabulary seldom brings them. So most chains keep to the operators of one such part.
"""

from typing import NamedTuple

import torch

from tests.chains.tensors import DTYPES, Shapes


class Theme(NamedTuple):
    """Each mapping gives weights."""

    share: float
    families: dict
    dtypes: dict = DTYPES
    shapes: Shapes = Shapes()
    backward: float = 0.25  # how often floats get a backward pass


_ANYTHING = {
    **{"arithmetic": 16, "scalar": 8, "choice": 4, "fused": 2, "function": 6, "activation": 3},
    **{"step": 3, "integers": 4, "cast": 5, "sum": 8, "reduction": 6, "softmax": 5, "scan": 3},
    **{"product": 7, "attention": 2, "norm": 4, "loss": 2, "convolution": 4, "pool": 3, "order": 2},
    **{"reshape": 7, "view": 7, "copy": 5, "pad": 2, "write": 5, "index": 4},
}
_LOOP_FUSION = {
    **{"arithmetic": 12, "scalar": 8, "choice": 4, "fused": 2, "function": 8, "activation": 3},
    **{"step": 3, "integers": 6, "cast": 5, "softmax": 2, "reduction": 1, "view": 2},
}
_LIBRARY_CALLS = {
    **{"product": 9, "sum": 10, "arithmetic": 7, "reduction": 1},
    **{"scalar": 1, "function": 1, "cast": 1, "view": 2, "reshape": 1},
}
_GEOMETRY = {"product": 13, "sum": 11, "arithmetic": 3, "scalar": 1, "reduction": 1, "view": 1}
_BUFFERS = {
    **{"write": 12, "reshape": 5, "view": 3, "copy": 2, "pad": 1, "index": 0.5},
    **{"arithmetic": 4, "scalar": 4, "integers": 2, "cast": 1},
}
_MOSTLY_FLOAT32 = DTYPES | {torch.float32: 150, torch.float64: 20}
_LARGE = {1024: 1, 4096: 2, 16384: 1, 32768: 6, 65536: 1}
# Many points of few coordinates each. Libraries have separate kernels for thin matrices.
_THIN = Shapes(
    {4096: 1, 16384: 1, 32768: 7, 65536: 1},
    axes={1: 1, 2: 3, 3: 4, 4: 2, 6: 1},
    ranks={1: 1, 2: 12, 3: 2},
    long=1,
)
THEMES = [
    Theme(0.25, _ANYTHING, backward=0.35),
    Theme(0.11, _LOOP_FUSION),
    Theme(0.18, _LIBRARY_CALLS, _MOSTLY_FLOAT32, Shapes(_LARGE)),
    Theme(0.24, _GEOMETRY, _MOSTLY_FLOAT32, _THIN),
    Theme(0.22, _BUFFERS, DTYPES | {torch.float32: 12}),
]
