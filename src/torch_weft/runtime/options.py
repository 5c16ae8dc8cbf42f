"""The options, their defaults and their `WEFT_*` environment variables."""

import dataclasses
import os
import typing
from collections.abc import Mapping
from pathlib import Path

from torch_weft.platforms import PLATFORMS, tuning_names

_CHOICES = {
    "mode": ("auto", "compiled", "direct", "eager"),
    "platform": ("auto", *PLATFORMS),
    "interpreter": ("auto", "xla"),
}
_BOOLEANS = {"1": True, "true": True, "0": False, "false": False}


def _default_cache_dir() -> str:
    return str(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "torch-weft")


def _default_native_dir() -> str:
    return str(Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share") / "torch-weft")


@dataclasses.dataclass
class Options:
    """Described in docs/reference/options.md."""

    mode: str = "auto"
    platform: str = "auto"
    virtual_devices: int = 1
    strict: bool = False
    interpreter: str = "auto"
    background_compiles: bool = True
    bounded_sizes: bool = True
    disk_cache: bool = True
    cache_dir: str = dataclasses.field(default_factory=_default_cache_dir)
    cache_megabytes: int = 1024
    max_programs: int = 4096
    max_in_flight: int = 2
    keep_freed_memory: bool = True
    native: bool = True
    native_dir: str = dataclasses.field(default_factory=_default_native_dir)
    cpu_random: bool = False
    check_graphs: bool = False
    source_lines: bool = False
    verify: bool = False
    dump: str = ""
    disabled_passes: str = ""


_TYPES: dict[str, type] = typing.get_type_hints(Options)


def validated(name: str, value: object, label: str | None = None) -> object:
    label = label or name
    if name not in _TYPES:
        raise TypeError(f"unknown weft option {label!r}; the options are {', '.join(_TYPES)}")
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if type(value) is not _TYPES[name]:
        raise TypeError(f"{label} must be of type {_TYPES[name].__name__}, not {value!r}")
    if name in _CHOICES and value not in _CHOICES[name]:
        raise ValueError(f"{label} must be one of {', '.join(_CHOICES[name])}, not {value!r}")
    if type(value) is int and value < 1:
        raise ValueError(f"{label} must be at least 1, not {value}")
    return _pass_names(str(value), label) if name == "disabled_passes" else value


def _pass_names(text: str, label: str) -> str:
    names, known = sorted(set(text.replace(",", " ").split())), ["all", *tuning_names()]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(
            f"{label} names {', '.join(unknown)}, but only tuning passes can be switched off: "
            + ", ".join(known)
        )
    return " ".join(names)


def from_environment(environment: Mapping[str, str]) -> Options:
    chosen = Options()
    for variable, text in environment.items():
        if variable.startswith("WEFT_") and text:
            name = variable.removeprefix("WEFT_").lower()
            value: object = text
            if _TYPES.get(name) is bool:
                value = _BOOLEANS.get(text.lower(), text)
            elif _TYPES.get(name) is int and text.isdecimal():
                value = int(text)
            setattr(chosen, name, validated(name, value, label=variable))
    return chosen


options = from_environment(os.environ)
