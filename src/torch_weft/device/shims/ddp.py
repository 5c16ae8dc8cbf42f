"""Keeps DDP's map of used parameters on the CPU, for `find_unused_parameters` and `static_graph`.

C++ copies the map to a device through pinned memory, which a Python device cannot allocate.
"""

import functools
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from torch_weft.device.tensors import DEVICE_TYPE, is_weft


def install() -> None:
    owner: Any = DistributedDataParallel
    original = owner._pre_forward

    @functools.wraps(original)
    def pre_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.device_type == DEVICE_TYPE and (self.find_unused_parameters or self.static_graph):
            used = self.reducer._get_local_used_map()
            if used is not None and is_weft(used):
                used.data = used.new_zeros(used.shape, device="cpu")
        return original(self, *args, **kwargs)

    owner._pre_forward = pre_forward
