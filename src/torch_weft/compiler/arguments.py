"""How a program takes its arguments: buffers in memory's order, then scalars packed by type."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from torch_weft.compiler.ir import Constants, ScalarInput
from torch_weft.compiler.rules.dtypes import Array, ArrayType, numpy_dtype
from torch_weft.graph.layout import Layout
from torch_weft.graph.nodes import Graph
from torch_weft.internals.jax_names import with_weak_type
from torch_weft.types import Scalar

Launcher = Callable[..., Sequence[Array]]
_PACKED_DTYPES = {float: np.float64, int: np.int64}


class ScalarInputs(NamedTuple):
    floats: tuple[ScalarInput, ...]
    ints: tuple[ScalarInput, ...]

    @classmethod
    def among(cls, constants: Constants) -> "ScalarInputs":
        found = [
            ScalarInput(slot, position, scalar)
            for slot, scalars in enumerate(constants)
            for position, scalar in enumerate(scalars)
            if isinstance(scalar, type)
        ]
        return cls(*(tuple(s for s in found if s.kind is kind) for kind in _PACKED_DTYPES))

    def among_constants(self, scalars: Sequence[Sequence[Scalar]]) -> Constants:
        """The inverse of `among`."""
        constants: list[list[Scalar | type]] = [list(numbers) for numbers in scalars]
        for slot, position, kind in (*self.floats, *self.ints):
            constants[slot][position] = kind
        return constants

    def types(self) -> list[ArrayType]:
        return [ArrayType((len(group),), _PACKED_DTYPES[group[0].kind]) for group in self if group]

    def pack(self, scalars: Sequence[Sequence[Scalar]]) -> list[np.ndarray]:
        return [
            np.array([scalars[slot][position] for slot, position, _ in group], dtype)
            for group, dtype in zip(self, _PACKED_DTYPES.values(), strict=True)
            if group
        ]

    def unpack(self, arrays: Sequence[Array]) -> dict[ScalarInput, Array]:
        return {
            scalar: with_weak_type(packed[index], True)
            for group, packed in zip(filter(None, self), arrays, strict=True)
            for index, scalar in enumerate(group)
        }


def _unchanged(function: Launcher) -> Launcher:
    return function


class Placement(NamedTuple):
    """The devices that a program runs on. By default none is named: JAX takes its first."""

    devices: Sequence[jax.Device] = ()
    inputs: Sequence[jax.sharding.Sharding | None] = ()
    outputs: object = None  # as `jax.jit` takes them
    adapt: Callable[[Launcher], Launcher] = _unchanged  # the graph's function -> the one to compile
    launcher: Callable[..., Launcher] = _unchanged  # the executable -> what takes buffers' arrays


def physical_type(layout: Layout, sharding: jax.sharding.Sharding | None) -> ArrayType:
    return ArrayType(layout.physical_shape, numpy_dtype(layout.dtype), sharding=sharding)


def donated_inputs(graph: Graph) -> list[int]:
    donated = set(graph.donated)
    return [index for index, slot in enumerate(graph.input_slots()) if slot in donated]
