"""Holds signals back where their Python handlers must not raise, as that of Ctrl-C does."""

# `signal` wraps each call in an enum lookup that costs ten times the call.
import _signal  # type: ignore[import-not-found]
import _thread
import gc
import itertools
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

_SIGNALS = sorted(_signal.valid_signals())


def _python_handlers() -> dict[int, Any]:
    """By signal. Handlers run in the main thread, and only it may change them."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    is_handled = map(callable, map(_signal.getsignal, _SIGNALS))
    return {n: _signal.getsignal(n) for n in itertools.compress(_SIGNALS, is_handled)}


class uninterrupted:
    """Signals wait for the end of the block."""

    __slots__ = ("_handlers", "_held", "_is_active")

    def __enter__(self) -> None:
        self._handlers = _python_handlers()
        self._held: dict[int, FrameType] = {}
        # Off while handlers are swapped, so that a swap cut short leaves no signal ignored.
        self._is_active = False
        for number in self._handlers:
            _signal.signal(number, self._receive)
        self._is_active = True

    def _receive(self, number: int, frame: FrameType) -> None:
        if self._is_active:
            self._held[number] = frame
        else:
            self._handlers[number](number, frame)

    def __exit__(self, *exception: object) -> None:
        self._is_active = False
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        while self._held:
            self._receive(*self._held.popitem())


class _Postponing(NamedTuple):
    handler: Callable[[int, FrameType], Any]
    is_unsafe: Callable[[], bool]

    def __call__(self, number: Any, frame: FrameType) -> None:
        if self.is_unsafe() or _is_collector_callback(frame):
            # Sent again from this thread, it would arrive before this call returns.
            _thread.start_new_thread(_thread.interrupt_main, (number,))
        else:
            self.handler(number, frame)


def _is_collector_callback(frame: FrameType | None) -> bool:
    """JAX has one, and Python ignores what it raises: Ctrl-C during a collection would be lost."""
    return frame is not None and frame.f_code in [getattr(c, "__code__", 0) for c in gc.callbacks]


def postpone_signals(is_unsafe: Callable[[], bool]) -> None:
    """From now on, the present handlers run a moment later whenever `is_unsafe()`."""
    for number, handler in _python_handlers().items():
        if not isinstance(handler, _Postponing):
            _signal.signal(number, _Postponing(handler, is_unsafe))


def has_default_interrupt() -> bool:
    return _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler
