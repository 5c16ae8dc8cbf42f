"""Many processes, one device each: the "weft" process group, and differentiable collectives."""

from torch_weft.distributed.functional import (
    all_gather,
    all_reduce,
    all_to_all,
    collective_permute,
    rank,
    reduce_scatter,
    world_size,
)

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "collective_permute",
    "rank",
    "reduce_scatter",
    "world_size",
]
