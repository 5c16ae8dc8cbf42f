"""Says "CUDA" only to the code that is not going to call CUDA itself.

PyTorch and this package always get the truth. Installed libraries learn that CUDA is available, so
that they choose the device. But they ask where a tensor is in order to pick a kernel, so there only
the program's own code is told "cuda".
"""

import enum
import functools
import re
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from torch_weft.integrations import INSIST_ON_CUDA

_INSTALLED = re.compile(r"/(site|dist)-packages/")
# These count as the program even where they are installed.
program_packages = {"__main__", "__mp_main__", *INSIST_ON_CUDA}


class Asker(enum.Enum):
    PYTORCH = enum.auto()
    LIBRARY = enum.auto()
    PROGRAM = enum.auto()


def _asker() -> Asker:
    """Who has called the function that calls this."""
    frame = sys._getframe(1).f_back
    scope = frame.f_globals if frame else globals()
    return _kind_of(scope.get("__name__"), scope.get("__file__"))


@functools.cache
def _kind_of(module: str | None, path: str | None) -> Asker:
    package = str(module).partition(".")[0]
    if package in ("torch", "torch_weft"):
        return Asker.PYTORCH
    is_library = _INSTALLED.search(str(path)) and package not in program_packages
    return Asker.LIBRARY if is_library else Asker.PROGRAM


def answering(truth: Callable[[Any], Any], answer: Callable[[Any, Any], object]) -> Any:
    """A method or a getter. For the program, `answer` gets the object and the truth."""

    def ask(instance: object) -> object:
        return answer(instance, truth(instance)) if _asker() is Asker.PROGRAM else truth(instance)

    return ask


def disguise_module(module: ModuleType, answers: Mapping[str, object]) -> None:
    """Have the program and its libraries find these in the place of the module's own members."""

    def member(name: str) -> property:
        shown = [answers[name]]

        def get(_: ModuleType) -> object:
            return vars(module)[name] if _asker() is Asker.PYTORCH else shown[0]

        def put(_: ModuleType, value: object) -> None:
            if _asker() is Asker.PYTORCH:
                vars(module)[name] = value
            else:  # `mock.patch` puts back what it has found in the dictionary
                shown[0] = answers[name] if value is vars(module)[name] else value

        return property(get, put)

    members: dict[str, object] = {name: member(name) for name in answers if name in vars(module)}
    # Without a hook, Python 3.14 reads a module's dictionary past these once a line has warmed up.
    members["__getattr__"] = ModuleType.__getattribute__
    module.__class__ = type(type(module).__name__, (type(module),), members)
