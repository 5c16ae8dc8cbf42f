"""The command line of `weft` and `python -m torch_weft`."""

import argparse
import functools
import sys

from torch_weft import api
from torch_weft.launcher import children, cuda, programs
from torch_weft.native.build import AbsentError, build
from torch_weft.runtime.options import options

_FLAGS = {
    "--cuda": 'make "cuda" mean this device',
    "--cpu-random": "draw the CPU's own random numbers, slowly, to compare a run with the CPU's",
    "--report": "print explain() at the end",
    "--build": "only build the native front, and wait",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "weft", description='Run a Python program with the device "weft".', allow_abbrev=False
    )
    for flag, meaning in _FLAGS.items():
        parser.add_argument(flag, action="store_true", help=meaning)
    programs.add_arguments(parser)
    arguments = parser.parse_args()
    if arguments.build:
        if arguments.command:
            parser.error("--build takes no program")
        _build()
        return
    run = programs.chosen(parser, arguments)
    package = programs.command_in(arguments)[0].partition(".")[0] if arguments.is_module else ""
    _prepare(arguments.cuda, arguments.cpu_random, package)
    try:
        run()
    finally:
        if arguments.report:
            sys.stdout.flush()
            print(api.explain(), file=sys.stderr)


def _prepare(as_cuda: bool, cpu_random: bool, package: str) -> None:
    if as_cuda:
        cuda.install(package)
    if cpu_random:
        api.configure(cpu_random=True)
    children.repeat(functools.partial(_prepare, as_cuda, cpu_random, package))


def _build() -> None:
    try:
        print(f"The native front is {build(options.native_dir)}")
    except (AbsentError, OSError) as error:
        sys.exit(f"The native front cannot be built: {error}")
