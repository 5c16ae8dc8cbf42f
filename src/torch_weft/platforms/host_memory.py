"""Has glibc keep freed memory, as a GPU's caching allocator does.

XLA's CPU client allocates a program's scratch memory and results at every launch. By default glibc
maps large blocks anew each time, and the page faults can cost more than the program's arithmetic.
"""

import ctypes
import functools
import platform
import time
from dataclasses import dataclass

# mallopt's parameters, from malloc.h.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_KEPT_BYTES = (1 << 31) - 1
_ALIGNMENT_BYTES = 96  # what glibc asks for on top of a block that is aligned to 64
_FREE_MOVES, _LAUNCHES_PER_MOVE = 8, 16  # page faults follow each
_MAX_WAITS, _WAIT_SECONDS = 32, 1e-4
_GROWTH_BYTES = 32 << 20
_highest_end = 0
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
if _glibc is not None:
    _glibc.sbrk.restype = ctypes.c_void_p


def share_one_arena() -> None:
    """Only the main arena can keep a block of more than 64 MB. Each thread picks its arena once."""
    if _glibc is not None:
        _glibc.mallopt(_ARENA_MAX, 1)


@functools.cache
def keep_freed_memory() -> None:
    """For the whole process."""
    if _glibc is not None:
        _glibc.mallopt(_MMAP_MAX, 0)
        _glibc.mallopt(_TRIM_THRESHOLD, _KEPT_BYTES)


def _heap_end(glibc: ctypes.CDLL) -> int:
    return glibc.sbrk(ctypes.c_ssize_t(0))


def release_freed_memory() -> None:
    """The interpreter, the compiler and a program each need blocks of other sizes."""
    global _highest_end
    if _glibc is not None:
        _glibc.malloc_trim(0)
        _highest_end = min(_highest_end, _heap_end(_glibc))


def release_if_grown() -> None:
    """A heap that still grows has holes which its blocks do not fit, and which would stay.

    Regaining what was released here is no growth, or each release would bring on the next.
    """
    global _highest_end
    if _glibc is not None and (end := _heap_end(_glibc)) > _highest_end + _GROWTH_BYTES:
        _glibc.malloc_trim(0)
        _highest_end = end


@dataclass
class _Block:
    address: int = 0
    launches: int = 0
    moves: int = 0


@functools.lru_cache(maxsize=64)
def _block_of(nbytes: int) -> _Block:
    return _Block()


def keep_one_scratch_block(nbytes: int) -> None:
    """Before a launch: have its scratch memory land where the last launch had it.

    XLA frees that a moment after its results are ready. And glibc may be unable to put an aligned
    block into the hole that one of its size has left; then the hole is given back.
    """
    block = _block_of(nbytes)
    block.launches += 1
    if _glibc is None or block.moves > _FREE_MOVES + block.launches // _LAUNCHES_PER_MOVE:
        return
    _glibc.malloc.restype = ctypes.c_void_p
    for waits_left in reversed(range(_MAX_WAITS)):
        address = _glibc.malloc(ctypes.c_size_t(nbytes + _ALIGNMENT_BYTES)) or 0
        is_in_place = abs(address - block.address) < nbytes // 8
        if not (is_in_place or waits_left):
            block.address, block.moves = address, block.moves + 1
            _glibc.malloc_trim(0)  # the heap will regain this, so `_highest_end` stays
        _glibc.free(ctypes.c_void_p(address))
        if is_in_place:
            return
        time.sleep(_WAIT_SECONDS)
