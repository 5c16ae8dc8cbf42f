"""Holds Ctrl-C back over the few statements that must happen together."""

# `signal` wraps each call in an enum lookup that costs ten times the call.
import _signal  # type: ignore[import-not-found]
import threading
from typing import Any


class uninterrupted:
    __slots__ = ("_handler", "_received")

    def __enter__(self) -> None:
        self._received: tuple[Any, ...] | None = None
        self._handler = None
        if threading.current_thread() is threading.main_thread():
            handler = _signal.getsignal(_signal.SIGINT)
            if callable(handler):
                self._handler = handler
                _signal.signal(_signal.SIGINT, self._receive)

    def _receive(self, *signal_and_frame: Any) -> None:
        self._received = signal_and_frame

    def __exit__(self, *exception: object) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._received is not None:
                self._handler(*self._received)
