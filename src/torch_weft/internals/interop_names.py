"""The private names that profiling, export, compat and the flags of precision rely on."""

import contextlib
from collections.abc import Iterator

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
