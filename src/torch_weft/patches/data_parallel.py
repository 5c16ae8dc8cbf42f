"""Keeps `nn.DataParallel` as it is on a machine with no accelerator: a plain wrapper."""

from torch_weft.dispatch.tensors import DEVICE_TYPE
from torch_weft.patches import registry


@registry.wrap(
    "torch.nn.parallel.data_parallel._get_available_device_type",
    "`DataParallel` would move a CPU's module to the device, and then fail to scatter its inputs.",
)
def _without_the_device(original: registry.Original) -> object:
    return None if (found := original()) == DEVICE_TYPE else found
