"""`torch_xla.debug.metrics`, from `torch_weft.metrics()`. A name is absent until it has counted."""

import collections
import math

from torch_weft import api

__all__ = [
    "clear_all",
    "counter_names",
    "counter_value",
    "executed_fallback_ops",
    "metric_data",
    "metric_names",
    "metrics_report",
    "short_metrics_report",
]


def _fallbacks() -> dict[str, int]:
    counts: collections.Counter[str] = collections.Counter()
    for op, count in api.metrics().fallbacks.items():
        counts["::".join(op.split(".")[:2])] += count
    return counts


def _counters() -> dict[str, int]:
    now = api.metrics()
    counts = {
        "UncachedCompile": now.compiles,
        "CachedCompile": now.cache_hits,
        "PersistentCacheHit": now.disk_hits,
    }
    return {name: count for name, count in (counts | _fallbacks()).items() if count}


def _metrics() -> dict[str, tuple[int, float, tuple[()]]]:
    """The count, the total in nanoseconds (NaN where it is not measured), and no samples."""
    now = api.metrics()
    totals = {
        "CompileTime": (now.compiles, now.compile_seconds * 1e9),
        "ExecuteTime": (now.executions, math.nan),
        "TransferFromDeviceTime": (now.host_reads, math.nan),
    }
    return {name: (count, total, ()) for name, (count, total) in totals.items() if count}


def counter_names() -> list[str]:
    return list(_counters())


def counter_value(name: str) -> int | None:
    return _counters().get(name)


def metric_names() -> list[str]:
    return list(_metrics())


def metric_data(name: str) -> tuple[int, float, tuple[()]] | None:
    return _metrics().get(name)


def executed_fallback_ops() -> list[str]:
    return list(_fallbacks())


def metrics_report() -> str:
    lines = []
    for name, (count, total, _) in _metrics().items():
        lines += [f"Metric: {name}", f"  TotalSamples: {count}"]
        lines += [] if math.isnan(total) else [f"  Accumulator: {total / 1e6:.3f}ms"]
    for name, count in _counters().items():
        lines += [f"Counter: {name}", f"  Value: {count}"]
    return "\n".join(lines)


short_metrics_report = metrics_report
clear_all = api.reset_metrics
