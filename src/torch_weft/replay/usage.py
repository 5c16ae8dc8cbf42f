"""Which code a step runs, and so which globals and attributes it can read."""

import contextlib
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from types import CodeType, FrameType

import torch
from torch.optim.lr_scheduler import LRScheduler

from torch_weft.patches import registry

_INFRASTRUCTURE = frozenset(
    {*sys.stdlib_module_names, "jax", "jaxlib", "numpy", "torch", "torch_weft"}
)
_RATE_READERS = frozenset({"param_groups", "get_last_lr", "_last_lr"})
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")


def is_infrastructure(module_name: str, path: str | None = None) -> bool:
    """Libraries whose own globals and classes do not change what a step computes."""
    package = str(module_name).partition(".")[0]
    if package in sys.stdlib_module_names:  # a user's `code.py` or `test/` may have such a name
        path = path or getattr(sys.modules.get(module_name), "__file__", None)
        return path is None or path.startswith(_STANDARD_LIBRARY)
    return package in _INFRASTRUCTURE


class Usage:
    """Grows over the observed calls of one function."""

    def __init__(self) -> None:
        self.code: set[CodeType] = set()
        # Every name that the code which ran has or mentions.
        self.attributes: set[str] = {"forward", "__call__"}
        self.user_names: set[str] = set()  # likewise, outside PyTorch
        self.globals: dict[int, tuple[dict[str, object], set[str]]] = {}
        self.reads_rates = False  # if so, a learning rate is a constant of the recording
        self.on_schedule: Callable[..., None] | None = None  # told of each scheduler's step

    @property
    def size(self) -> int:
        return len(self.attributes) + sum(len(names) for _, names in self.globals.values())

    @registry.each_time(
        "sys: the thread's trace function",
        "Until the call returns it notes which code runs. A debugger or `coverage` sees none.",
        when="`torch_weft.compile` watches a call",
    )
    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        previous = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(previous)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> None:
        code = frame.f_code
        if code.co_name == "step" and self.on_schedule and _is_outermost_schedule(frame):
            self.on_schedule(*(frame.f_locals[n] for n in code.co_varnames[: code.co_argcount]))
        if code not in self.code:
            self.code.add(code)
            self._add(code, frame.f_globals)

    def _add(self, code: CodeType, namespace: dict[str, object]) -> None:
        module = str(namespace.get("__name__"))
        is_user = not is_infrastructure(module, code.co_filename)
        if not is_user and not module.startswith("torch."):
            return
        names = {*code.co_names, *(value for value in code.co_consts if type(value) is str)}
        self.attributes |= {code.co_name, *names}
        if is_user:
            self.user_names |= names
            self.reads_rates |= bool(names & _RATE_READERS)
        if is_user or namespace is vars(torch.nn.modules.module):  # that one has the global hooks
            self.globals.setdefault(id(namespace), (namespace, set()))[1].update(code.co_names)


def _is_outermost_schedule(frame: FrameType) -> bool:
    def is_schedule(frame: FrameType) -> bool:
        return frame.f_code.co_name == "step" and isinstance(
            frame.f_locals.get("self"), LRScheduler
        )

    caller = frame.f_back
    while caller is not None and not is_schedule(caller):
        caller = caller.f_back
    return caller is None and is_schedule(frame)
