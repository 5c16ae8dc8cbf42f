"""The seconds that the device's own Python takes, by what it is doing."""

import enum
import functools
import threading
from collections.abc import Callable
from time import perf_counter
from typing import ParamSpec, TypeVar

from torch_weft.diagnostics.meter import meter

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class Activity(enum.IntEnum):
    INTERPRETING, LAUNCHING, REPLAYING, COMPILING, WAITING = range(5)


class _ThisThread(threading.local):
    counted = 0.0
    is_left_out = False


_this_thread = _ThisThread()
seconds = [0.0 for _ in Activity]


def uncounted_time() -> float:
    """A clock that leaves out this thread's activities, so that no second counts twice."""
    return perf_counter() - _this_thread.counted


def leave_out_this_thread() -> None:
    """For one that works beside the job, and so takes none of its time."""
    _this_thread.is_left_out = True


class timed:
    """Counts a block's or a function's time towards an activity, less that of any inside it."""

    __slots__ = ("_activity", "_start")

    def __init__(self, activity: Activity) -> None:
        self._activity = activity

    def __enter__(self) -> None:
        self._start = uncounted_time()

    def __exit__(self, *exception: object) -> None:
        if not _this_thread.is_left_out:
            taken = uncounted_time() - self._start
            seconds[self._activity] += taken
            _this_thread.counted += taken
            meter.forget_gap()

    def __call__(self, function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        @functools.wraps(function)
        def timing(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            with timed(self._activity):
                return function(*args, **kwargs)

        return timing
