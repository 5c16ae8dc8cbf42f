"""Wraps each signal handler as it is set, so that `runtime/interrupts.py` can hold it back."""

import _signal  # type: ignore[import-not-found]

from torch_weft.runtime import interrupts


def install() -> None:
    # `signal` looks these up at each call, so even `from signal import signal` comes here.
    _signal.signal, _signal.getsignal = interrupts.set_handler, interrupts.get_handler
    interrupts.wrap_present_handlers()
