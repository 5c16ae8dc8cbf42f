"""Errors that surface after the call that caused them has returned."""

import collections
from dataclasses import dataclass
from typing import NoReturn

import torch


@dataclass(frozen=True, eq=False)
class Fault:
    """Stands in for every value that depends on failed work."""

    kind: type[Exception]
    message: str
    cause: Exception | None = None

    def throw(self) -> NoReturn:
        if self in _unreported:
            _unreported.remove(self)
        raise self.kind(self.message) from self.cause


_unreported: collections.deque[Fault] = collections.deque(maxlen=1)


def operator_fault(
    kind: type[Exception],
    message: str,
    op: object,
    site: str | None,
    cause: Exception | None = None,
) -> Fault:
    where = f"{op}, called at {site}" if site else str(op)
    return report(Fault(kind, f"{message} (in {where})", cause))


def is_out_of_memory(error: Exception) -> bool:
    signs = ("RESOURCE_EXHAUSTED", "Out of memory", "DefaultCPUAllocator")
    return any(sign in str(error) for sign in signs)


def fault_from(error: Exception, op: object, site: str | None = None) -> Fault:
    kind = type(error)
    if is_out_of_memory(error):
        kind = torch.OutOfMemoryError
    elif "Gloo " in str(error) and kind.__module__.startswith("jax"):
        lost = f"a collective failed: another rank has died, or did not call it in time. {error}"
        return operator_fault(torch.distributed.DistBackendError, lost, op, site)
    elif kind.__module__.partition(".")[0] not in ("builtins", "torch"):
        kind = RuntimeError  # JAX's own classes mean nothing to a PyTorch program
    # A traceback would keep the frames, and their buffers, alive.
    return operator_fault(kind, str(error), op, site, error.with_traceback(None))


def report(fault: Fault) -> Fault:
    """Have the next host read raise `fault`, unless an earlier one is already waiting."""
    if not _unreported:
        _unreported.append(fault)
    return fault


def raise_unreported() -> None:
    if _unreported:
        _unreported[0].throw()
