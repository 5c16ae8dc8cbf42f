"""Adds the kernels inside programs to what `torch.profiler` shows."""

import json
import weakref
from pathlib import Path
from typing import Any

from torch.autograd.profiler_util import FunctionEvent

from torch_weft.diagnostics import kernel_trace
from torch_weft.diagnostics.kernel_trace import Kernel, KernelTrace
from torch_weft.patches import registry
from torch_weft.runtime import backend, launches
from torch_weft.scheduling.session import session

_PROFILE = "torch.autograd.profiler.profile"
_FIRST_THREAD = 1 << 30  # beyond the numbers of PyTorch's threads, and of the system's
_kernels = weakref.WeakKeyDictionary[object, list[Kernel]]()


@registry.wrap(f"{_PROFILE}._start_trace", "It has XLA trace the kernels inside programs.")
def _start(original: registry.Original, profile: object) -> None:
    original(profile)
    kernel_trace.running[:] = [KernelTrace()]


@registry.wrap(f"{_PROFILE}.__exit__", "It waits for the programs, and ends that trace.")
def _stop(original: registry.Original, profile: Any, *exception: object) -> object:
    if not (profile.enabled and kernel_trace.running) or backend.in_bad_fork():
        return original(profile, *exception)
    try:
        with session.lock:
            trace = kernel_trace.running.pop()
            launches.settle()
            _kernels[profile] = trace.stop()
    finally:
        result = original(profile, *exception)
    return result


@registry.wrap(f"{_PROFILE}._parse_kineto_results", "It adds those kernels to the events.")
def _parse(original: Any, profile: object, result: Any, *args: object, **kwargs: object) -> object:
    events, origin = original(profile, result, *args, **kwargs), result.trace_start_ns()
    first_id = max((event.id for event in events), default=0) + 1
    for number, kernel in enumerate(_kernels.get(profile, ()), first_id):
        start, end = (kernel.start_ns - origin) / 1000, (kernel.end_ns - origin) / 1000
        events.append(
            FunctionEvent(
                id=number,
                name=kernel.name,
                trace_name=kernel.name,
                overload_name="",
                thread=_FIRST_THREAD + kernel.thread,
                start_us=start,
                end_us=end,
                input_shapes=[],
                stack=[],
                flops=0,
            )
        )
    return sorted(events, key=lambda event: (event.time_range.start, -event.time_range.end))


@registry.wrap(f"{_PROFILE}.export_chrome_trace", "It adds them to the file.")
def _export(original: Any, profile: object, path: str, *args: object, **kwargs: object) -> None:
    original(profile, path, *args, **kwargs)
    if not (kernels := _kernels.get(profile)):
        return
    trace = json.loads(Path(path).read_bytes())
    origin = trace.get("baseTimeNanoseconds", 0)
    for kernel in kernels:
        start, length = (kernel.start_ns - origin) / 1000, (kernel.end_ns - kernel.start_ns) / 1000
        place = {"ph": "X", "cat": "kernel", "pid": "XLA", "tid": kernel.thread}
        trace["traceEvents"].append(place | {"name": kernel.name, "ts": start, "dur": length})
    Path(path).write_text(json.dumps(trace))
