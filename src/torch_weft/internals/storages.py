"""Gives a storage another address and size in place, so that every view of it follows."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import UntypedStorage

_C: Any = torch._C
_DEVICE = torch.device(_C._get_privateuse1_backend_name(), 0)
_storage_at = _C._construct_storage_from_data_pointer
_WORDS_SEARCHED = 10  # fewer than a StorageImpl has

# Libraries tell storages apart by their addresses, so each gets a range of its own. The ranges lie
# where no process can map memory: a stray access cannot corrupt anything.
_FIRST_ADDRESS = 1 << 62
_ADDRESS_MASK = (1 << 61) - 64
_next_address = 0


def _swap_by_fields() -> Callable[[UntypedStorage, UntypedStorage], None]:
    """torch 2.11 cannot swap. Find the two fields by giving them values that nothing else has."""
    words = ctypes.c_int64 * _WORDS_SEARCHED
    address_mark, size_mark = 0x5EF7_ADD4_E550_0000, 0x5EF7_5123_0000
    marked = _storage_at(address_mark, _DEVICE, size_mark)
    found = list(words.from_address(marked._cdata))
    if found.count(address_mark) != 1 or found.count(size_mark) != 1:
        raise ImportError("the address and size of a storage cannot be set")
    address_field, size_field = found.index(address_mark), found.index(size_mark)

    def swap(storage: UntypedStorage, spare: UntypedStorage) -> None:
        fields, new = words.from_address(storage._cdata), words.from_address(spare._cdata)
        fields[address_field], fields[size_field] = new[address_field], new[size_field]

    return swap


swap_implementations = _C._swap_tensor_impl
set_versions = _C._autograd._unsafe_set_version_counter
_swap = getattr(_C.StorageBase, "_swap_data_ptr_", None) or _swap_by_fields()


def give_size(storage: UntypedStorage, nbytes: int) -> None:
    """Give an empty storage a size and an address, or empty a full one. Needs the lock."""
    global _next_address
    address = _next_address
    _next_address = (address + nbytes + 64) & _ADDRESS_MASK
    _swap(storage, _storage_at(_FIRST_ADDRESS + address if nbytes else 0, _DEVICE, nbytes))
