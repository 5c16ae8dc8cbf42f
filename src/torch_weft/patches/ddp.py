"""Fits `DistributedDataParallel` to a device with one index and no pinned allocator."""

import functools
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from torch_weft.dispatch.tensors import DEVICE_TYPE, is_weft


def _adapt(model: Any) -> None:
    if model.device_ids:  # the local rank, which would index a list of one stream
        model.device_ids[0] = 0
    if model.find_unused_parameters or model.static_graph:
        # C++ would copy the map of used parameters through pinned memory, which it cannot get.
        used = model.reducer._get_local_used_map()
        if used is not None and is_weft(used):
            used.data = used.new_zeros(used.shape, device="cpu")


def install() -> None:
    owner: Any = DistributedDataParallel
    original = owner._pre_forward

    @functools.wraps(original)
    def pre_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.device_type == DEVICE_TYPE:
            _adapt(self)
        return original(self, *args, **kwargs)

    owner._pre_forward = pre_forward
