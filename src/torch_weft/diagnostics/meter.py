"""Adds up the time of each kind of call. `native/meter.h` is the same in C++."""

import enum
import time

from torch_weft.runtime.front import front

# A longer time between two calls is the user's own work, not the Python that issues operators.
_LONGEST_GAP = 200e-6
_SAMPLE_INTERVAL = 0.01

# For each kind: its calls, the seconds in them, and the seconds just before them.
Reading = list[tuple[int, float, float]]


class Kind(enum.IntEnum):
    DIRECT, RECORDED, READ, COPY = range(4)


class Meter:
    def __init__(self) -> None:
        self._totals: Reading = [(0, 0.0, 0.0) for _ in Kind]
        self._next_samples = [0.0 for _ in Kind]
        self._last_end = 0.0

    def note(self, kind: int, seconds: float) -> bool:
        """Of a call that has just ended. True if it is time to see whose line this is."""
        now, (calls, inside, before) = time.perf_counter(), self._totals[kind]
        gap, self._last_end = now - seconds - self._last_end, now
        inside, before = inside + seconds, before + gap * (0 < gap < _LONGEST_GAP)
        self._totals[kind] = calls + 1, inside, before
        # A read takes no time of its own to speak of.
        progress = now if kind == Kind.READ else inside + before
        if progress < self._next_samples[kind]:
            return False
        self._next_samples[kind] = progress + _SAMPLE_INTERVAL
        return True

    def forget_gap(self) -> None:
        """The time since the last call has been counted elsewhere."""
        self._last_end = 0.0

    def read(self) -> Reading:
        return list(self._totals)


meter: Meter = front.meter if front else Meter()
