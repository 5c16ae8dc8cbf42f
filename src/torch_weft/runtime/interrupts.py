"""Holds signals back where their Python handlers must not raise, as that of Ctrl-C does."""

# `signal` wraps each call in an enum lookup that costs ten times the call.
import _signal  # type: ignore[import-not-found]
import itertools
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_SIGNALS = sorted(_signal.valid_signals())


class uninterrupted:
    """Signals wait for the end of the block: all, or those that land in a frame that `holds`."""

    __slots__ = ("_handlers", "_held", "_holds", "_is_active")

    def __init__(self, holds: Callable[[FrameType], bool] | None = None) -> None:
        self._holds = holds
        self._handlers: dict[int, Any] = {}
        self._held: dict[int, FrameType] = {}
        # Off while handlers are swapped, so that a swap cut short leaves no signal ignored.
        self._is_active = False

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            is_handled = map(callable, map(_signal.getsignal, _SIGNALS))
            for number in itertools.compress(_SIGNALS, is_handled):
                self._handlers[number] = _signal.getsignal(number)
                _signal.signal(number, self._receive)
        self._is_active = True

    def _receive(self, number: int, frame: FrameType) -> None:
        holds = self._holds
        if self._is_active and (holds is None or holds(frame) or frame.f_globals is globals()):
            self._held[number] = frame
        else:
            self._handlers[number](number, frame)

    def __exit__(self, *exception: object) -> None:
        self._is_active = False
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) == self._receive:  # or the block has set its own
                _signal.signal(number, handler)
        while self._held:
            self._receive(*self._held.popitem())
