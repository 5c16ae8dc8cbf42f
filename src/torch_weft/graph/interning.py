"""One object per distinct key, so that the hot path compares and hashes by identity."""

import weakref
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class InternTable(Generic[T]):
    """Holds at most `capacity` objects itself, and still finds older ones that are in use."""

    def __init__(self, capacity: int) -> None:
        self.recent: dict[Hashable, T] = {}  # hot paths look here first
        self._in_use: weakref.WeakValueDictionary[Hashable, T] = weakref.WeakValueDictionary()
        self._capacity = capacity

    def find(self, key: Hashable) -> T | None:
        value = self.recent.get(key)
        if value is None and (value := self._in_use.get(key)) is not None:
            self.add(key, value)
        return value

    def add(self, key: Hashable, value: T) -> T:
        if len(self.recent) >= self._capacity:
            self._retire_recent()
        self.recent[key] = value
        return value

    def _retire_recent(self) -> None:
        # One by one, so that those which nothing else holds die before the table has grown.
        for key in list(self.recent):
            if (value := self.recent.pop(key, None)) is not None:
                self._in_use[key] = value

    def clear(self) -> None:
        self.recent.clear()
        self._in_use.clear()
