"""Gives a storage another address and size in place, so that every view of it follows."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C
_DEVICE = torch.device(_C._get_privateuse1_backend_name(), 0)
_storage_at = _C._construct_storage_from_data_pointer
_WORDS_SEARCHED = 10  # fewer than a StorageImpl has


def _by_swapping(storage: Any, address: int, nbytes: int) -> None:
    """Two storages can only be swapped if one of them is empty, or they are of one size."""
    storage._swap_data_ptr_(_storage_at(address, _DEVICE, nbytes))


def _by_writing_fields() -> Callable[[Any, int, int], None]:
    """torch 2.11 cannot swap. Find the two fields by giving them values that nothing else has."""
    words = ctypes.c_int64 * _WORDS_SEARCHED
    address_mark, size_mark = 0x5EF7_ADD4_E550_0000, 0x5EF7_5123_0000
    marked = _storage_at(address_mark, _DEVICE, size_mark)
    found = list(words.from_address(marked._cdata))
    if found.count(address_mark) != 1 or found.count(size_mark) != 1:
        raise ImportError("the address and size of a storage cannot be set")
    address_field, size_field = found.index(address_mark), found.index(size_mark)

    def place(storage: Any, address: int, nbytes: int) -> None:
        fields = words.from_address(storage._cdata)
        fields[address_field], fields[size_field] = address, nbytes

    return place


# (storage, address, nbytes); either the storage or the new size must be empty.
place_storage = _by_swapping if hasattr(_C.StorageBase, "_swap_data_ptr_") else _by_writing_fields()
