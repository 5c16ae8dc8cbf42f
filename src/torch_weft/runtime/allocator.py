"""TRANSITIONAL"""

from torch_weft.platforms.host_memory import release_freed_memory

__all__ = ["release_freed_memory"]
