"""torch_xla's names on the weft device. Nothing changes until `install()` is called."""

import sys

from torch_weft.compat import modules, processes
from torch_weft.launcher import children
from torch_weft.patches import aliases, registry

__all__ = ["install"]


def install() -> None:
    """Make `import torch_xla` give these names, and make "xla" mean "weft"."""
    if modules.are_installed():
        return
    if "torch_xla" in sys.modules:
        raise RuntimeError("torch_xla is already imported: call install() before importing it")
    aliases.add("xla")
    for module in (modules, processes):
        registry.apply(module.__name__, processes.ON_INSTALL)
    children.repeat(install)
