"""Counts of what the device has done."""

import collections
import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class Metrics:
    """Counts since the start of the process or the last `reset_metrics()`."""

    ops: int  # operators issued to the device, views excepted
    compiles: int
    compile_seconds: float
    executions: int  # launches of a compiled graph
    cache_hits: int  # launches that found their program in memory
    disk_hits: int
    interpreted_ops: int
    host_reads: int
    fallbacks: Mapping[str, int]  # operator -> times it ran on the CPU for want of a rule
    vendor_calls: Mapping[str, int]  # operator -> times that a program called ATen's kernel
    captures: int  # recordings made by `compile`
    replays: int
    uncaptured: Mapping[str, int]  # reason -> calls of a compiled function that could not replay


class Counters:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.ops = self.compiles = self.executions = self.cache_hits = self.disk_hits = 0
        self.interpreted_ops = self.host_reads = self.captures = self.replays = 0
        self.compile_seconds = 0.0
        self.fallbacks: collections.Counter[str] = collections.Counter()
        self.vendor_calls: collections.Counter[str] = collections.Counter()
        self.uncaptured: collections.Counter[str] = collections.Counter()

    def snapshot(self) -> Metrics:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(Metrics)}
        for name, value in values.items():
            if isinstance(value, dict):
                values[name] = dict(value)
        return Metrics(**values)


counters = Counters()
