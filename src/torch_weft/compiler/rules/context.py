"""What a rule may ask of the compile that it is part of: the target, and run-time checks."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch


class Target(NamedTuple):
    """The settings that a program depends on."""

    platform: str
    default_dtype: torch.dtype
    fast_matmul: bool = False  # float32 products may use TF32 or its like
    fast_convolution: bool = False
    placement: str = ""  # differs once the process has joined a group, or uses a mesh


class Check(NamedTuple):
    failed: jax.Array
    kind: type[Exception]
    message: str
    details: tuple[Any, ...]


_current: contextvars.ContextVar[tuple[Target, list[Check]]] = contextvars.ContextVar("lowering")


@contextlib.contextmanager
def lowering_for(compile_target: Target) -> Iterator[list[Check]]:
    checks: list[Check] = []
    token = _current.set((compile_target, checks))
    try:
        yield checks
    finally:
        _current.reset(token)


def target() -> Target:
    return _current.get()[0]


def require(holds: jax.Array, kind: type[Exception], message: str, *details: Any) -> None:
    """Raise `kind` by the next host read unless all of `holds` is true.

    `details` are integers that broadcast to `holds`; their values at its first false element
    fill the `{}` in `message`. The rule must be registered with `can_fail=True`.
    """
    holds = jnp.asarray(holds)
    if holds.size:
        first = jnp.argmin(holds.ravel()) if details else None
        found = tuple(jnp.broadcast_to(detail, holds.shape).ravel()[first] for detail in details)
        _current.get()[1].append(Check(~holds.all(), kind, message, found))
