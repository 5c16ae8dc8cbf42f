"""What a dry run found."""

import collections
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?[\w.-]+ = .*? ([a-z][\w-]*)\(", re.MULTILINE)
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "custom-call"}
_LIBRARY_CALL = re.compile(r'custom_call_target="([^"]+)"|stablehlo\.custom_call @([\w$]+)')


@dataclass(frozen=True)
class DryRun:
    """Prints as a report. What only a compiler knows is None for a target that is only lowered."""

    target: str
    is_compiled: bool
    argument_bytes: int
    result_bytes: int
    reused_bytes: int  # of results that take the place of an argument
    scratch_bytes: int | None
    device_bytes: int | None
    host_reads: tuple[str, ...]  # the user's lines
    fallbacks: Mapping[str, int]
    hlo: str = field(repr=False)

    @property
    def peak_bytes(self) -> int | None:
        if self.scratch_bytes is None:
            return None
        return self.argument_bytes + self.result_bytes - self.reused_bytes + self.scratch_bytes

    @property
    def fits(self) -> bool | None:
        if self.peak_bytes is None or self.device_bytes is None:
            return None
        return self.peak_bytes <= self.device_bytes

    @property
    def library_calls(self) -> dict[str, int]:
        return dict(collections.Counter(map("".join, _LIBRARY_CALL.findall(self.hlo))))

    @property
    def kernels(self) -> int | None:
        """XLA's own, with a loop counted as one."""
        if not self.is_compiled:
            return None
        entry = self.hlo.partition("\nENTRY ")[2].partition("\n}")[0]
        return sum(opcode not in _FREE for opcode in _INSTRUCTION.findall(entry))

    def __str__(self) -> str:
        how = "compiled" if self.is_compiled else "only lowered, not compiled,"
        rows = {
            "arguments": _size(self.argument_bytes),
            "results": f"{_size(self.result_bytes)} ({_size(self.reused_bytes)} in place)",
        }
        if self.is_compiled:
            verdict = "fits in" if self.fits else "does not fit in"
            rows["scratch"] = _size(self.scratch_bytes)
            rows["peak"] = f"{_size(self.peak_bytes)}, which {verdict} {_size(self.device_bytes)}"
            rows["kernels"] = str(self.kernels)
        rows["library calls"] = _counted(self.library_calls)
        rows["fallbacks"] = _counted(self.fallbacks)
        rows["host reads"] = _counted(collections.Counter(self.host_reads))
        if self.host_reads:
            rows["host reads"] += "; each was answered with zeros, and may split the step"
        lines = (f"  {name:14} {text}" for name, text in rows.items())
        return "\n".join([f"The step was {how} for {self.target}. Nothing was run.", *lines])


def _size(count: int | None) -> str:
    return f"{(count or 0) / 1e6:,.1f} MB"


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({count})" for name, count in counts.items()) or "none"
