"""Prepares each process that `multiprocessing` spawns, before it imports the program."""

import multiprocessing.spawn  # noqa: F401  (it is patched)
from collections.abc import Callable
from typing import Any

from torch_weft.patches import registry

_ON_LAUNCH = "a program runs through the launcher or `compat`"
_preparations: list["_CallOnLoad"] = []


class _CallOnLoad:
    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function

    def __reduce__(self) -> Any:
        return self._function, ()


def repeat(function: Callable[[], object]) -> None:
    """Have every spawned process call `function`, which must be picklable."""
    _preparations.append(_CallOnLoad(function))
    registry.apply(__name__, _ON_LAUNCH)


@registry.wrap(
    "multiprocessing.spawn.get_preparation_data",
    "A spawned process would import the program without the device and its other names.",
    when=_ON_LAUNCH,
)
def _with_preparations(original: Callable[[str], dict[str, object]], name: str) -> object:
    return original(name) | {"torch_weft": _preparations}
