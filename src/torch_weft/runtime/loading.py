"""Loads a program that another process compiled. Linking a large one takes seconds."""

import atexit
import threading
from collections.abc import Callable

import jax

from torch_weft.runtime.interrupts import uninterrupted
from torch_weft.runtime.program import Program


class Loader(threading.Thread):
    """XLA lets go of the GIL meanwhile. Once it has ended, it has a program or a failure."""

    def __init__(self, load: Callable[[], Program]) -> None:
        super().__init__(name="weft-loader", daemon=True)
        self._load = load
        self.program: Program | None = None
        self.failure = ""

    def run(self) -> None:
        try:
            with jax.enable_x64(True):
                self.program = self._load()
        except Exception as error:
            self.failure = str(error)


@atexit.register
def _finish_before_exit() -> None:
    """A thread inside XLA would crash a process that is taken apart around it."""
    with uninterrupted():
        for thread in threading.enumerate():
            if isinstance(thread, Loader):
                thread.join()
