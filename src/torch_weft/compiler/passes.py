"""What a pass is. It either corrects or tunes.

Tuning changes no answer beyond rounding, so users may switch it off by name.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch_weft.compiler.ir import Function
from torch_weft.compiler.primitives import Trace

IR = TypeVar("IR", Function, Trace)
Version = tuple[int, ...]


@dataclass(frozen=True)
class XlaFault:
    """A fault of some versions of jax. Where it is fixed, its workaround does not run."""

    report: str
    first: Version
    fixed: Version

    def affects(self, version: Version | None) -> bool:
        return version is None or self.first <= version < self.fixed


@dataclass(frozen=True, repr=False)
class Pass(Generic[IR]):
    rewrite: Callable[[IR], IR]  # returns its argument if it changes nothing
    is_tuning: bool
    fault: XlaFault | None = None

    @property
    def name(self) -> str:
        return self.rewrite.__name__

    def __repr__(self) -> str:
        return self.name


def tuning(rewrite: Callable[[IR], IR]) -> Pass[IR]:
    return Pass(rewrite, is_tuning=True)


def correctness(rewrite: Callable[[IR], IR]) -> Pass[IR]:
    return Pass(rewrite, is_tuning=False)


def workaround(fault: XlaFault) -> Callable[[Callable[[Trace], Trace]], Pass[Trace]]:
    return lambda rewrite: Pass(rewrite, is_tuning=False, fault=fault)
