"""Reads and writes the views of padded storages. A window and its starts are sizes here."""

from collections.abc import Sequence

from torch_weft.graph.views import Window
from torch_weft.sizes.symbols import Dim
from torch_weft.sizes.values import Padded, packed


def read_view(
    memory: Padded, window: Window, starts: Sequence[Dim], shape: Sequence[Dim]
) -> Padded:
    """`memory` has the storage's dimensions in the storage's order."""
    block = memory.reshape(window.grid)
    for dim, extent in enumerate(zip(window.sizes, starts, window.steps, strict=True)):
        block = block.sliced(dim, *extent)
    return block.reshape([shape[dim] for dim in window.dims]).spread(window.dims, packed(shape))


def write_view(memory: Padded, window: Window, starts: Sequence[Dim], new: Padded) -> Padded:
    """The memory's new contents."""
    still = [dim for dim in range(new.ndim) if dim not in window.dims]
    for dim in still:
        new = new.sliced(dim, 1)
    new = new.permute([*window.dims, *still]).reshape(window.sizes)
    old = memory.reshape(window.grid)
    is_kept = None
    for dim, (size, extent) in enumerate(zip(window.sizes, window.grid, strict=True)):
        if size != extent:
            new, gaps = new.placed(dim, old.axes[dim], old.number(starts[dim]), window.steps[dim])
            is_kept = gaps if is_kept is None else is_kept | gaps
    return (new if is_kept is None else is_kept.select(old, new)).reshape(memory.dims)
