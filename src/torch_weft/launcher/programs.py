"""Runs a script or a module in this process, as `python` itself would."""

import argparse
import functools
import importlib.machinery
import os
import runpy
import sys
import types
from collections.abc import Callable
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a script, and its arguments")


def command_in(arguments: argparse.Namespace) -> list[str]:
    return arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command


def chosen(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> Callable[[], None]:
    """What runs the program. If there is none, it exits with the usage."""
    if not (command := command_in(arguments)):
        parser.error("name a script, or -m and a module")
    if arguments.is_module:
        return functools.partial(_run_module, command)
    try:
        return functools.partial(_run_script, Path(command[0]).read_bytes(), command)
    except OSError as error:
        parser.error(f"cannot read {command[0]}: {error.strerror}")


def _begin(command: list[str], folder: str) -> None:
    sys.argv[:] = command
    if not sys.flags.safe_path:
        sys.path[0] = folder


def _run_module(command: list[str]) -> None:
    _begin(command, os.getcwd())
    runpy.run_module(command[0], run_name="__main__", alter_sys=True)


def _run_script(source: bytes, command: list[str]) -> None:
    """`runpy.run_path` cannot give `__file__` its whole path and leave `sys.argv` as it is."""
    path = Path(command[0]).absolute()
    _begin(command, str(path.resolve().parent))
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    script.__file__ = str(path)
    script.__loader__ = importlib.machinery.SourceFileLoader("__main__", str(path))
    exec(compile(source, path, "exec"), vars(script))
