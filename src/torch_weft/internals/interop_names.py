"""The private names that profiling relies on."""

from typing import Any

import torch

# `record_function` goes through the dispatcher, and costs microseconds with no profiler running.
fast_record_function: Any = torch._C._profiler._RecordFunctionFast
