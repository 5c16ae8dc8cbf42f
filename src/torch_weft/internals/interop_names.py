"""The private names that profiling, export, compat and the flags of precision rely on."""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType

import torch

# `record_function` goes through the dispatcher, and costs microseconds with no profiler running.
fast_record_function = torch._C._profiler._RecordFunctionFast


@contextlib.contextmanager
def announcing_export() -> Iterator[None]:
    """Libraries skip the shortcuts that read values while `torch.compiler.is_exporting()`."""
    flags = vars(torch.compiler)
    before = {name: flags[name] for name in ("_is_compiling_flag", "_is_exporting_flag")}
    flags.update(dict.fromkeys(before, True))
    try:
        yield
    finally:
        flags.update(before)


# By the family of kernels and the operator. The public flags raise once the two APIs were mixed.
float32_precision = torch._C._get_fp32_precision_getter
_MOVES_A_MODULE = torch.nn.Module._apply.__code__


def is_moving_a_module() -> bool:
    """Whether this thread is inside `Module.to` or its like."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _MOVES_A_MODULE:
        frame = frame.f_back
    return frame is not None
