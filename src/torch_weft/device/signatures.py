"""Splits an operator's arguments into its signature, its tensors and its changing scalars."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from torch_weft.graph.interning import InternTable
from torch_weft.graph.layout import Layout, layout_of
from torch_weft.graph.nodes import Call, Hole, Scalar
from torch_weft.internals.torch_names import OpOverload, schema
from torch_weft.lowerings.schemas import is_written
from torch_weft.lowerings.table import ALL, Rule

CALLS: InternTable[Call] = InternTable(capacity=8192)
_INT64 = range(-(1 << 63), 1 << 63)
_Tensor = torch.Tensor
_default_dtype = torch.get_default_dtype

# Given a tensor, adds its layout to the key and returns what stands for it.
Reader = Callable[[torch.Tensor, list[Any]], Any]


class Signatures:
    """The calls of one operator."""

    def __init__(self, op: OpOverload, rule: Rule) -> None:
        self.op, self.rule = op, rule
        arguments = schema(op).arguments
        self._names = [argument.name for argument in arguments]
        self._varying = {argument.name for argument in arguments if _may_vary(argument, rule)}
        self._written = {a.name for a in arguments if is_written(a) or a.name in rule.mutates}
        # As on CUDA, index tensors may stay on the CPU.
        self.host_arguments = {a.name for a in arguments if str(a.type) == "List[Optional[Tensor]]"}

    def scan(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], read: Reader
    ) -> tuple[tuple[Any, ...], list[Any], list[Scalar]]:
        """The key of the signature, the operands and the scalars. This is the hot path."""
        key: list[Any] = [self, _default_dtype()]
        operands = []
        scalars = []
        if kwargs:
            key += kwargs
        for name, value in self._named(args, kwargs) if kwargs else zip(self._names, args):  # noqa: B905
            kind = type(value)
            if kind is _Tensor:
                operands.append(read(value, key))
            elif kind is float or kind is int:
                key.append(kind)
                if name in self._varying and (kind is float or value in _INT64):
                    scalars.append(value)
                else:
                    key.append(value if value == value and value else repr(value))
            elif kind is list:
                key.append(len(value))
                for item in value:
                    if isinstance(item, _Tensor):
                        operands.append(read(item, key))
                    else:
                        key.append(item if type(item) is int else repr(item))
            elif isinstance(value, _Tensor):
                operands.append(read(value, key))
            elif kind is complex:
                key.append(repr(value))
            elif name != "generator":
                key.append(value)
        return tuple(key), operands, scalars

    def _named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        return iter([*zip(self._names, args, strict=False), *kwargs.items()])

    def outline(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        """The call that `scan` keyed, with its outputs still unknown."""
        inputs: list[Layout] = []
        scalar_types: list[type] = []
        written: list[int] = []

        def hollow(name: str, value: Any, in_list: bool = False) -> Any:
            if isinstance(value, _Tensor):
                if name in self._written:
                    written.append(len(inputs))
                inputs.append(layout_of(value))
                return Hole.TENSOR
            if type(value) is list:
                return [hollow(name, item, in_list=True) for item in value]
            is_number = type(value) is float or (type(value) is int and value in _INT64)
            if is_number and name in self._varying and not in_list:
                scalar_types.append(type(value))
                return Hole.SCALAR
            return None if name == "generator" else value

        holes = [hollow(name, value) for name, value in self._named(args, kwargs)]
        return Call(
            self.op,
            tuple(inputs),
            outputs=(),
            args=tuple(holes[: len(args)]),
            kwargs=dict(zip(kwargs, holes[len(args) :], strict=True)),
            scalar_types=(*scalar_types, *[int] * self.rule.is_random),
            written=tuple(written),
            can_fail=self.rule.can_fail,
            is_random=self.rule.is_random,
        )

    def map_tensors(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], convert: Callable[..., Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Apply `convert(tensor, argument name, is written)` to every tensor."""

        def visit(name: str, value: Any) -> Any:
            if type(value) is list:
                return [visit(name, item) for item in value]
            is_tensor = isinstance(value, _Tensor)
            return convert(value, name, name in self._written) if is_tensor else value

        values = [visit(name, value) for name, value in self._named(args, kwargs)]
        return values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))

    @property
    def mutates(self) -> bool:
        return bool(self._written)


def _may_vary(argument: Any, rule: Rule) -> bool:
    kind = str(argument.type).removeprefix("Optional[").removesuffix("]")
    if kind == "Tensor" or argument.name in rule.varying:
        return True
    return ALL in rule.varying and kind in ("number", "float")


def tensors_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """In the order of a call's operands."""
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, _Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, _Tensor)]
    return found


def draws_of(call: Call) -> int:
    """How far a random call advances the stream. A complex element takes two numbers."""
    return 2 * max(1, *(math.prod(layout.shape) for layout in call.outputs if layout))
