"""The recent cuts, compiles and fallbacks, each with the user's line: what `explain()` shows."""

import collections
import contextlib
import dataclasses
import os
import sys
from types import FrameType

import torch

UNKNOWN_SITE = "an unknown line"
_LIBRARY_PATHS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
    contextlib.__file__,
)


def user_site() -> str:
    """The innermost line on the stack that belongs to neither PyTorch nor this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY_PATHS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else UNKNOWN_SITE


@dataclasses.dataclass(frozen=True)
class Event:
    kind: str  # "cut", "compile", "fallback" or "capture"
    site: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Explanation:
    """Prints as a report; `events` maps each distinct event, oldest first, to its count."""

    events: dict[Event, int]
    why_no_native_front: str = ""

    def __str__(self) -> str:
        lines = [
            f"{event.kind} at {event.site}: {event.reason}" + f" ({count} times)" * (count > 1)
            for event, count in self.events.items()
        ]
        lines = lines or ["no cut, compile or fallback so far"]
        if self.why_no_native_front:
            lines.append(
                f"every operator is slow without the native front: {self.why_no_native_front}"
            )
        return "\n".join(lines)

    __repr__ = __str__


_MAX_DISTINCT_EVENTS = 1000
_log: collections.Counter[tuple[str, str, str]] = collections.Counter()


def note(kind: str, reason: str, site: str | None = None) -> None:
    _log[kind, site or user_site(), reason] += 1
    if len(_log) > _MAX_DISTINCT_EVENTS:
        del _log[next(iter(_log))]


def explanation(why_no_native_front: str = "") -> Explanation:
    return Explanation({Event(*key): count for key, count in _log.items()}, why_no_native_front)


def clear() -> None:
    _log.clear()
