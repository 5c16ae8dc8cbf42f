"""Looks at a program after each pass: to verify it, and to write it to the `dump` folder."""

from __future__ import annotations

import itertools
import os
import warnings
from pathlib import Path

from torch_weft.compiler.ir import Function
from torch_weft.compiler.primitives import Trace
from torch_weft.compiler.printer import format_function, format_trace
from torch_weft.compiler.verifier import verify
from torch_weft.internals.lazy_jax import jax
from torch_weft.runtime.options import options

_program_numbers = itertools.count(1)


class Inspector:
    """Observes one compile."""

    def __init__(self) -> None:
        self._stages: list[tuple[str, str]] = []

    def __call__(self, stage: str, before: Function | Trace, after: Function | Trace) -> None:
        if options.check_graphs:
            verify(before, after, stage)
        if options.dump:
            text = format_function(after) if isinstance(after, Function) else format_trace(after)
            self._stages.append((f"{stage}.txt", text))

    def dump(self, executable: jax.stages.Compiled | None) -> None:
        """The stages so far. An export, or a compile that failed, has no executable."""
        if not options.dump:
            return
        if executable is not None:
            self._stages.append(("optimized.hlo", executable.as_text() or ""))
        # With the process's id, so that ranks and later runs can share the folder.
        folder = Path(options.dump).expanduser() / f"{os.getpid()}-{next(_program_numbers):03}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for number, (name, text) in enumerate(self._stages):
                (folder / f"{number:02}-{name}").write_text(text + "\n", encoding="utf-8")
        except OSError as error:
            remedy = "Set the option `dump` to a folder that you can write to."
            warnings.warn(
                f"weft cannot dump a program to {folder}: {error}. {remedy}", stacklevel=2
            )
        self._stages.clear()
