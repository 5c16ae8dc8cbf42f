"""torch_xla's names on the weft device. Nothing changes until `install()` is called."""

import sys

from torch_weft.compat import device_strings, modules
from torch_weft.patches import registry

__all__ = ["install"]


def install() -> None:
    """Make `import torch_xla` give these names, and make "xla" mean "weft" in this thread."""
    if not modules.are_installed():
        if "torch_xla" in sys.modules:
            raise RuntimeError("torch_xla is already imported: call install() before importing it")
        for module in (modules, device_strings):
            registry.apply(module.__name__, device_strings.ON_INSTALL)
    device_strings.translate_in_this_thread()
