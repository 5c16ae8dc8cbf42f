"""Decides whether the device's results are ones that the CPU might have given.

Each element has its own allowance: a few times the furthest that the CPU, in the chain's own
dtypes, falls from the CPU in float64. Integers and booleans have none. Samples of the CPU's error
are drawn only while an element is in doubt, which gives the verdict that all of them would.
"""

from typing import NamedTuple

import torch

from tests.chains import rounding
from tests.chains.chain import widest

_SAMPLES = 32
_MARGIN = 3


class Fault(NamedTuple):
    kind: str  # crash, hang, error, layout, nan, integer, value, or unjudged
    message: str
    tolerance: float | None = None  # with which a plain comparison shows it


def judge(chain, results):
    """The first fault in `results`, or None. Raises `Undefined` if none is promised."""
    expected = chain.run()
    doubts = {}
    for place, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            layouts = [f"{x.dtype}{list(x.shape)}" for x in (got, wanted)]
            return Fault("layout", f"{chain.result_names[place]} is {' and not '.join(layouts)}")
        if not _same(got, wanted).all():
            doubts[place] = got, wanted
    if not doubts:
        return None
    try:
        precise = chain.run_in_float64()
    except (RuntimeError, IndexError):  # as when a view of the bytes needs the narrow dtype
        precise = expected
    doubts = {
        place: _Floats(*pair, precise[place]) if rounding.is_float(pair[0]) else _Integers(*pair)
        for place, pair in doubts.items()
    }
    for seed in range(_SAMPLES + 1):
        doubts = {place: doubt for place, doubt in doubts.items() if doubt.wrong.any()}
        if not doubts:
            return None
        if seed < _SAMPLES:
            others = rounding.sample(chain, seed)
            for place, doubt in doubts.items():
                doubt.admit(others[place])
    faults = [doubt.fault(chain.result_names[place]) for place, doubt in doubts.items()]
    return min(faults, key=lambda fault: fault.kind)


def _same(a, b):
    return (a == b) | ((a != a) & (b != b))


def _describe(name, wrong, worst, **columns):
    place = [int(i) for i in torch.unravel_index(worst, wrong.shape)] if wrong.dim() else []
    values = ", ".join(f"{label} {x.flatten()[worst].item()}" for label, x in columns.items())
    return f"{name} is wrong in {int(wrong.sum())} of {wrong.numel()} places; at {place}: {values}"


class _Integers:
    """Exact, but for an element that the rounding of a float before it decides."""

    def __init__(self, got, wanted):
        self.got, self.wanted, self.wrong = got, wanted, got != wanted

    def admit(self, other):
        self.wrong &= other == self.wanted

    def fault(self, name):
        first = self.wrong.flatten().byte().argmax()
        return Fault("integer", _describe(name, self.wrong, first, weft=self.got, cpu=self.wanted))


class _Floats:
    def __init__(self, got, wanted, precise):
        limits, wide = torch.finfo(got.dtype), widest(got.dtype)
        self.got, self.wanted = got.to(wide), wanted.to(wide)
        precise = precise.to(wide) if precise.shape == got.shape else self.wanted
        self.precise = precise.where(precise.isfinite(), self.wanted)
        is_rounded_right = self.got == precise.to(got.dtype).to(wide)  # an overflow, too
        self.distance = (self.got - self.precise).abs()
        size = self.precise.abs().nan_to_num(0, 0, 0)
        flushed = limits.tiny * (limits.eps if got.dtype == torch.float16 else 1)
        self.allowance = self.last_bit = size * limits.eps + flushed
        self.wrong = ~is_rounded_right | (self.wanted.isfinite() & ~self.got.isfinite())
        self.admit(self.wanted)

    def admit(self, other):
        other = other.to(self.got.dtype)
        error = (other - self.precise).abs().nan_to_num(0, 0, 0)
        self.allowance = self.allowance.maximum(_MARGIN * error + self.last_bit)
        # No allowance reaches NaN or infinity. Only a CPU that gives them too excuses them.
        is_right = _same(self.got, other) | (
            self.got.isfinite() & (self.distance <= self.allowance)
        )
        # At the very edge of a domain or of the range, rounding decides everything.
        is_right |= self.got.isfinite() & (other.isfinite() != self.wanted.isfinite())
        if other.is_complex():  # which part of a complex infinity is NaN is not defined
            is_right |= ~self.got.isfinite() & ~other.isfinite()
        self.wrong &= ~is_right

    def fault(self, name):
        new_nans = self.wrong & self.got.isnan() & self.wanted.isfinite()
        wrong = new_nans if new_nans.any() else self.wrong
        excess = (self.distance / self.allowance).nan_to_num(torch.inf, torch.inf)
        worst = excess.where(wrong, -1).argmax()
        columns = {"weft": self.got, "cpu": self.wanted, "float64": self.precise}
        message = _describe(name, wrong, worst, **columns, allowed=self.allowance)
        gap = (self.got - self.wanted).abs().flatten()[worst]
        tolerance = float(gap) / 2 if gap.isfinite() else None
        return Fault("nan" if new_nans.any() else "value", message, tolerance)
