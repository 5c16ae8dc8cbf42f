"""The recent cuts, compiles and fallbacks, each with the user's line."""

import collections
import contextlib
import dataclasses
import os
import sys
import sysconfig
from types import CodeType, FrameType

import torch

UNKNOWN_SITE = "an unknown line"
PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
TORCH = os.path.dirname(torch.__file__) + os.sep
LIBRARY_PATHS = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    *(os.path.dirname(os.path.dirname(path)) + os.sep for path in (PACKAGE, TORCH)),
)
_NEVER_NAMED = (PACKAGE, TORCH, contextlib.__file__, "<frozen ")
_NAMED_LAST = (*LIBRARY_PATHS, "<string>", "<eval_with_key>")


def user_site(frame: FrameType | None = None, outermost: CodeType | None = None) -> str:
    """The innermost line outside installed libraries, or failing that outside PyTorch."""
    frame, fallback = frame or sys._getframe(1), UNKNOWN_SITE
    while frame is not None and frame.f_code is not outermost:
        path = frame.f_code.co_filename
        if not path.startswith(_NEVER_NAMED):
            if not path.startswith(_NAMED_LAST):
                return f"{path}:{frame.f_lineno}"
            if fallback is UNKNOWN_SITE:
                fallback = f"{path}:{frame.f_lineno}"
        frame = frame.f_back
    return fallback


def calling_site() -> str:
    """The innermost line outside PyTorch, which may be a library's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_NEVER_NAMED):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else UNKNOWN_SITE


@dataclasses.dataclass(frozen=True)
class Event:
    kind: str  # "cut", "compile", "fallback" or "capture"
    site: str
    reason: str


_MAX_DISTINCT_EVENTS = 1000
_log: collections.Counter[tuple[str, str, str]] = collections.Counter()


def note(kind: str, reason: str, site: str | None = None) -> None:
    _log[kind, site or user_site(), reason] += 1
    if len(_log) > _MAX_DISTINCT_EVENTS:
        del _log[next(iter(_log))]


def counts() -> dict[Event, int]:
    """Of each distinct event, the oldest first."""
    return {Event(*key): count for key, count in _log.copy().items()}


def clear() -> None:
    _log.clear()
