"""Holds signals back where their Python handlers must not raise, as that of Ctrl-C does.

Each handler is wrapped once, when it is set, so a block that holds signals back only counts.
"""

# Its functions, unlike those of `signal`, take and return handlers as they are.
import _signal  # type: ignore[import-not-found]
import _thread
import gc
import threading
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

Handler = Callable[[int, FrameType | None], object]

_set_handler, _get_handler = _signal.signal, _signal.getsignal
_send_to_main_thread: Callable[..., None] = _thread.interrupt_main
_unsafe_places: list[Callable[[], bool]] = []


class _Blocks(threading.local):
    """Handlers run in the main thread, so another thread's block holds nothing back."""

    def __init__(self) -> None:
        self.depth = 0
        self.held: dict[int, tuple[_Deferring, FrameType | None]] = {}


_blocks = _Blocks()


class _Deferring(NamedTuple):
    handler: Handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _is_unsafe(frame):
            # No code of ours runs where such a place ends, so the signal is sent again. Sent from
            # this thread, it would arrive before this call returns.
            _thread.start_new_thread(_send_to_main_thread, (number,))
        elif _blocks.depth:
            _blocks.held[number] = self, frame
        else:
            self.handler(number, frame)


def _is_unsafe(frame: FrameType | None) -> bool:
    for is_here in _unsafe_places:
        if is_here():
            return True
    # JAX has a callback, and Python ignores what it raises: Ctrl-C in a collection would be lost.
    return frame is not None and frame.f_code in [getattr(c, "__code__", 0) for c in gc.callbacks]


class uninterrupted:
    """Signals wait for the end of the block."""

    __slots__ = ()

    def __enter__(self) -> None:
        _blocks.depth += 1

    def __exit__(self, *exception: object) -> None:
        _blocks.depth -= 1
        if _blocks.held and not _blocks.depth:
            _deliver_held()


def _deliver_held() -> None:
    number, (handler, frame) = _blocks.held.popitem()
    try:
        handler(number, frame)
    finally:
        if _blocks.held:
            _deliver_held()


def hold_signals_while(is_here: Callable[[], bool]) -> None:
    """For a place in C++, which no block can surround."""
    _unsafe_places.append(is_here)


def set_handler(number: int, handler: Handler | int | None, /) -> object:
    """`signal.signal`, for a handler that can be held back."""
    return _unwrapped(_set_handler(number, _Deferring(handler) if callable(handler) else handler))


def get_handler(number: int, /) -> object:
    """`signal.getsignal`. It gives the user's own handler, which asyncio looks for."""
    return _unwrapped(_get_handler(number))


def _unwrapped(handler: object) -> object:
    return handler.handler if isinstance(handler, _Deferring) else handler


def wrap_present_handlers() -> None:
    if threading.get_ident() == threading.main_thread().ident:
        for number in _signal.valid_signals():
            if callable(handler := _get_handler(number)) and not isinstance(handler, _Deferring):
                set_handler(number, handler)
