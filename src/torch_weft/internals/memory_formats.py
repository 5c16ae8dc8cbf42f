"""The memory format that ATen's kernels read from a tensor's strides. It has no public binding."""

from torch._prims_common import suggest_memory_format

__all__ = ["suggest_memory_format"]
