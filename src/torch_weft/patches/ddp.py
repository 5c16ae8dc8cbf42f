"""Fits `DistributedDataParallel` to a device with one index and no pinned allocator."""

from typing import Any

from torch_weft.dispatch.tensors import DEVICE_TYPE, is_weft
from torch_weft.patches import registry


def _adapt(model: Any) -> None:
    if model.device_ids:  # the local rank, which would index a list of one stream
        model.device_ids[0] = 0
    if model.find_unused_parameters or model.static_graph:
        # C++ would copy the map of used parameters through pinned memory, which it cannot get.
        used = model.reducer._get_local_used_map()
        if used is not None and is_weft(used):
            used.data = used.new_zeros(used.shape, device="cpu")


@registry.wrap(
    "torch.nn.parallel.DistributedDataParallel._pre_forward",
    "It takes the local rank for a device's index, and pins memory to find unused parameters.",
)
def _pre_forward(
    original: registry.Original, model: Any, /, *args: object, **kwargs: object
) -> object:
    if model.device_type == DEVICE_TYPE:
        _adapt(model)
    return original(model, *args, **kwargs)


def install() -> None:
    registry.apply(__name__)
