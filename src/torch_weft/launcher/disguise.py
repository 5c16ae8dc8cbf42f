"""Gives the program one answer, and PyTorch another.

PyTorch and this package ask about CUDA in order to call it, so they must get the truth. All other
code is the program, its libraries included.
"""

import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

_NOT_THE_PROGRAM = ("torch.", "torch_weft.")


def program_asks() -> bool:
    """Whether the program has called the function that calls this."""
    asker = sys._getframe(1).f_back
    return asker is not None and not (
        f"{asker.f_globals.get('__name__')}.".startswith(_NOT_THE_PROGRAM)
    )


def answering(truth: Callable[[Any], Any], answer: Callable[[Any, Any], object]) -> Any:
    """A method or a getter, whose `answer` gets the object and the truth."""

    def ask(instance: object) -> object:
        return answer(instance, truth(instance)) if program_asks() else truth(instance)

    return ask


def disguise_module(module: ModuleType, answers: Mapping[str, object]) -> None:
    """Have the program find these in the place of the module's own members."""

    def member(name: str) -> property:
        shown = [answers[name]]

        def get(_: ModuleType) -> object:
            return shown[0] if program_asks() else vars(module)[name]

        def put(_: ModuleType, value: object) -> None:
            if program_asks():  # `mock.patch` puts back what it has found in the dictionary
                shown[0] = answers[name] if value is vars(module)[name] else value
            else:
                vars(module)[name] = value

        return property(get, put)

    members = {name: member(name) for name in answers if name in vars(module)}
    module.__class__ = type(type(module).__name__, (type(module),), members)
