"""Finds what slows work that nothing else reports on, such as the front's direct calls.

The meter asks for a sample after every 10 ms of calls. The sample puts the time since the last
one down to a cause, at the line that is running. Over many samples, each line gets its share.
"""

import collections
from typing import NamedTuple

from torch_weft.diagnostics import costs
from torch_weft.diagnostics.costs import Cause
from torch_weft.diagnostics.meter import Kind, Reading, meter
from torch_weft.diagnostics.metrics import counters
from torch_weft.internals.interop_names import is_moving_a_module
from torch_weft.runtime.front import absence

_CALL_SECONDS = 25e-6 if absence else 4e-6  # of a direct call, before its kernel does any work
_SHARE_SAVED_BY_A_PROGRAM = 0.25  # of the kernels' work
_FEW_CALLS_PER_READ = 12
_RECENT_SEQUENCES = 16

PYTHON = Cause(
    "Python issues the operators one at a time, at every step.",
    "Put @torch_weft.compile on the function that does one whole step. It should have a hundred "
    "operators or more, and the job must outlast some seconds of compiling.",
)
READS = Cause(
    "A value is read on the host every few operators, as by item() or `if tensor:`. The work "
    "between two reads is too small for a program.",
    "Keep the value in a tensor: add it up there, choose with torch.where, and read it after the "
    "loop. Then put @torch_weft.compile on many turns at once.",
)
NEW_STEPS = Cause(
    "The operators change from step to step, as in a Python loop over a length that varies, so no "
    "program gets used again.",
    "Work on the whole tensor at once, and put @torch_weft.compile on the step.",
)
COPIES = Cause(
    "Tensors are copied between the CPU and the device.",
    "Move the model and the data to the device once, before the loop, and copy back only results.",
)
NO_FRONT = Cause(
    f"Every operator goes through Python, for want of the native front: {absence}.",
    "Run `python -m torch_weft --build`, which needs a C++ compiler, and leave WEFT_NATIVE unset.",
)


class Window(NamedTuple):
    """What the meter has counted between two readings."""

    calls: tuple[int, ...]  # each of these is by kind
    inside: tuple[float, ...]
    before: tuple[float, ...]

    @classmethod
    def between(cls, first: Reading, last: Reading) -> "Window":
        pairs = zip(first, last, strict=True)
        changes = [(new[0] - old[0], new[1] - old[1], new[2] - old[2]) for old, new in pairs]
        return cls(*zip(*changes, strict=True))

    def seconds(self, kind: Kind) -> float:
        return self.inside[kind] + self.before[kind]

    @property
    def arithmetic(self) -> float:
        """The seconds in direct calls that went into their kernels' real work."""
        return max(self.inside[Kind.DIRECT] - _CALL_SECONDS * self.calls[Kind.DIRECT], 0.0)

    def overhead(self, kind: Kind) -> float:
        """The seconds that a replay would not have taken."""
        return self.seconds(kind) - self.arithmetic * (kind is Kind.DIRECT)

    @property
    def has_many_reads(self) -> bool:
        operators = self.calls[Kind.DIRECT] + self.calls[Kind.RECORDED]
        reads = self.calls[Kind.READ]
        return reads > 1 and operators <= _FEW_CALLS_PER_READ * reads


class Sampler:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._start = meter.read()
        self._readings = [self._start for _ in Kind]  # at each kind's last sample
        self._replays = [counters.replays for _ in Kind]  # likewise
        self._fingerprints = collections.deque[int](maxlen=_RECENT_SEQUENCES)

    def since_reset(self) -> Window:
        return Window.between(self._start, meter.read())

    def note_call(self, kind: Kind, seconds: float = 0.0) -> None:
        """Of one that Python has handled. The front notes its own."""
        if meter.note(kind, seconds):
            self.sample(kind)

    def note_sequence(self, fingerprint: int) -> None:
        self._fingerprints.append(fingerprint)

    def sample(self, kind: int) -> None:
        earlier, self._readings[kind] = self._readings[kind], meter.read()
        replays, self._replays[kind] = self._replays[kind], counters.replays
        if not costs.is_cause_known():
            window = Window.between(earlier, self._readings[kind])
            cause, seconds = self._judge(Kind(kind), window, replays != counters.replays)
            if seconds > 0:
                costs.charge(cause, seconds)

    def _judge(self, kind: Kind, window: Window, has_replayed: bool) -> tuple[Cause, float]:
        if kind is Kind.COPY:
            return COPIES, window.inside[kind] * (not is_moving_a_module())
        if absence:
            return NO_FRONT, window.overhead(kind)
        has_many_reads = window.has_many_reads and not has_replayed  # a replay is many operators
        if kind is Kind.READ or has_many_reads:  # only a read's sample has the read's line
            lost = sum(map(window.overhead, (Kind.DIRECT, Kind.RECORDED, Kind.READ)))
            return READS, lost * (kind is Kind.READ and has_many_reads)
        if kind is Kind.DIRECT and len(set(self._fingerprints)) > _RECENT_SEQUENCES // 2:
            return NEW_STEPS, window.overhead(kind) + _SHARE_SAVED_BY_A_PROGRAM * window.arithmetic
        return PYTHON, window.overhead(kind)


sampler = Sampler()


class charging_overhead(costs.charging):
    """For a block that should have been a program, which would still have done the arithmetic."""

    def __enter__(self) -> costs.charging:
        self._reading = meter.read()
        return super().__enter__()

    def _needed_seconds(self) -> float:
        arithmetic = Window.between(self._reading, meter.read()).arithmetic
        return (1 - _SHARE_SAVED_BY_A_PROGRAM) * arithmetic
