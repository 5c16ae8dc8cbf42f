"""Errors that surface after the call that caused them has returned.

A fault belongs to the thread that issued the operator, whose next host read raises it. Another
thread meets it only by reading a value that depends on it.
"""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NoReturn

import torch

from torch_weft.runtime.threads import Issuer, issuer_at, this_thread


@dataclass(eq=False)
class Fault:
    """Stands in for every value that depends on failed work."""

    kind: type[Exception]
    message: str
    cause: Exception | None = None
    was_raised: bool = False  # in any thread: a worker's next job is not blamed for its last

    def throw(self) -> NoReturn:
        self.was_raised = True
        raise self.kind(self.message) from self.cause


def operator_fault(
    kind: type[Exception], message: str, op: object, site: str | None, runner: Issuer
) -> Fault:
    """A check failed, in a program that `runner` launched."""
    return _report(Fault(kind, _located(message, op, site)), issuer_at(site, runner))


def fault_from(error: Exception, op: object, site: str | None = None) -> Fault:
    """One node failed, as this thread ran it."""
    return _report(_translated(error, op, site), issuer_at(site, this_thread.issuer))


def program_fault(error: Exception, sites: Collection[str], runner: Issuer) -> Fault:
    """A whole program failed. If it has work of several threads, only its values raise."""
    fault = _translated(error, "a compiled program", None)
    issuers = {issuer_at(site, runner) for site in sites} or {runner}
    return _report(fault, issuers.pop()) if len(issuers) == 1 else fault


def is_out_of_memory(error: Exception) -> bool:
    signs = ("RESOURCE_EXHAUSTED", "Out of memory", "DefaultCPUAllocator")
    return any(sign in str(error) for sign in signs)


def _translated(error: Exception, op: object, site: str | None) -> Fault:
    kind = type(error)
    if is_out_of_memory(error):
        kind = torch.OutOfMemoryError
    elif "Gloo " in str(error) and kind.__module__.startswith("jax"):
        lost = f"a collective failed: another rank has died, or did not call it in time. {error}"
        return Fault(torch.distributed.DistBackendError, _located(lost, op, site))
    elif kind.__module__.partition(".")[0] not in ("builtins", "torch"):
        kind = RuntimeError  # JAX's own classes mean nothing to a PyTorch program
    # A traceback would keep the frames, and their buffers, alive. So would that of whatever the
    # thread that cut was handling at the time.
    error.__context__ = None
    return Fault(kind, _located(str(error), op, site), error.with_traceback(None))


def _located(message: str, op: object, site: str | None) -> str:
    return f"{message} (in {op}, called at {site})" if site else f"{message} (in {op})"


def _report(fault: Fault, issuer: Issuer) -> Fault:
    """Have the thread's next host read raise `fault`, unless an earlier one is already waiting."""
    if issuer.unreported is None or issuer.unreported.was_raised:
        issuer.unreported = fault
    return fault


def has_unreported() -> bool:
    return this_thread.issuer.unreported is not None


def raise_unreported() -> None:
    issuer = this_thread.issuer
    if (fault := issuer.unreported) is not None:
        issuer.unreported = None
        if not fault.was_raised:
            fault.throw()


@contextlib.contextmanager
def unreported_left_alone() -> Iterator[None]:
    """For trial runs, whose faults are not the user's."""
    issuer = this_thread.issuer
    waiting = issuer.unreported
    try:
        yield
    finally:
        issuer.unreported = waiting
