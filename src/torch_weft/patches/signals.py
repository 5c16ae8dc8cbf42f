"""Wraps each signal handler as it is set, so that `runtime/interrupts.py` can hold it back.

`signal` looks these functions up at each call, so even `from signal import signal` comes here.
"""

from torch_weft.patches import registry
from torch_weft.runtime import interrupts


@registry.replace(
    "_signal.signal",
    "A handler that raised inside autograd's C++ would abort the process, and one that raised "
    "during a launch would lose values. Each is wrapped, and runs a moment later there.",
)
def _setting(_: object) -> object:
    interrupts.wrap_present_handlers()
    return interrupts.set_handler


@registry.replace("_signal.getsignal", "It returns the handler, and not the wrapper around it.")
def _getting(_: object) -> object:
    return interrupts.get_handler
