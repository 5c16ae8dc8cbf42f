"""Has glibc keep freed memory, as a GPU's caching allocator does.

XLA's CPU client allocates a program's scratch memory and results at every launch. By default glibc
maps large blocks anew each time, and the page faults can cost more than the program's arithmetic.
"""

import ctypes
import platform

# mallopt's parameters, from malloc.h.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_KEPT_BYTES = (1 << 31) - 1
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """For the whole process. It must precede XLA's threads, which each pick an arena once."""
    if _glibc is not None:
        _glibc.mallopt(_MMAP_MAX, 0)
        _glibc.mallopt(_TRIM_THRESHOLD, _KEPT_BYTES)
        _glibc.mallopt(_ARENA_MAX, 1)  # only the main arena can hold a block of more than 64 MB


def release_freed_memory() -> None:
    """The interpreter, the compiler and a program each need blocks of other sizes."""
    if _glibc is not None:
        _glibc.malloc_trim(0)
