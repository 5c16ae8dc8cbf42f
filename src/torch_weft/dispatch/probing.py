"""Puts a call to PyTorch's CPU or meta kernel, with made-up data in place of its tensors."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_weft.graph.layout import Layout, layout_for, row_major_strides
from torch_weft.internals.torch_names import OpOverload, schema
from torch_weft.types import Args, Kernel, Kwargs

_CPU, _META = torch.device("cpu"), torch.device("meta")
# A miniature keeps the sizes up to this one, which operators give meanings to: pairs, RGB, ...
_KEPT_SIZE = 4
_LARGEST_UNRELATED_NUMBER = 64


class Operand(NamedTuple):
    """Stands for a tensor. Operands with the same `memory`, if it is not None, share a storage."""

    layout: Layout
    memory: int | None = None
    offset: int = 0


@dataclasses.dataclass(frozen=True)
class Question:
    """A call with operands for tensors and tuples for lists, so that it can be a key."""

    op: OpOverload
    values: Args
    keywords: tuple[str, ...]  # the names of the last values
    types: tuple[type, ...]  # 1 == 1.0 == True

    @classmethod
    def about(
        cls,
        op: OpOverload,
        args: Args,
        kwargs: Kwargs,
        operand_for: Callable[[torch.Tensor], Operand] | None = None,
    ) -> "Question":
        types = []

        def frozen(value: Any) -> Any:
            if type(value) in (list, tuple):
                return tuple(map(frozen, value))
            if operand_for and isinstance(value, torch.Tensor):
                return operand_for(value)
            types.append(type(value))
            return None if isinstance(value, torch.Generator) else value

        values = frozen((*args, *kwargs.values()))
        return cls(op, values, tuple(kwargs), tuple(types))

    def operands(self) -> Iterator[Operand]:
        for value in self.values:
            items = value if type(value) is tuple else (value,)
            yield from (item for item in items if type(item) is Operand)

    @property
    def elements(self) -> int:
        return sum(max(x.layout.numel, x.offset + x.layout.span) for x in self.operands())

    @property
    def has_sizes(self) -> bool:
        return any(type(v) is tuple and int in map(type, v) for v in self.values)

    @property
    def has_partial_overlap(self) -> bool:
        """A miniature cannot show this: it shares memory only between equal operands."""
        dense = {x for x in self.operands() if x.memory is not None and x.layout.is_dense}
        return any(
            a.memory == b.memory and a.offset <= b.offset < a.offset + a.layout.span
            for a, b in itertools.permutations(dense, 2)
        )

    def ask_meta(self, kernel: Kernel | None = None) -> object:
        def stand_in(operand: Operand) -> torch.Tensor:
            layout = operand.layout
            return torch.empty_strided(
                layout.shape, layout.strides, dtype=layout.dtype, device=_META
            )

        return self._call(kernel or self.op, stand_in, _META)

    def ask_cpu(self) -> object:
        """What the CPU kernel returns or raises. NotImplemented if that says nothing."""
        is_random = torch.Tag.nondeterministic_seeded in self.op.tags
        state = torch.get_rng_state() if is_random else None
        errors = []
        try:
            # Zeros are safe as indices and ones as divisors: only an error that both give is real.
            for integer in (0, 1):
                try:
                    return self._call(self.op, self._cpu_stand_ins(integer), _CPU)
                except torch.linalg.LinAlgError:
                    return NotImplemented
                except Exception as error:
                    if "with arguments from the 'CPU' backend" in str(error):
                        return NotImplemented
                    errors.append(error)
        finally:
            if state is not None:
                torch.set_rng_state(state)
        raise errors[0]

    def _cpu_stand_ins(self, integer: int) -> Callable[[Operand], torch.Tensor]:
        """Tensors of ones, or of `integer` where the dtype is not a floating one."""

        def filled(size: int, dtype: torch.dtype) -> torch.Tensor:
            value = 1 if dtype.is_floating_point or dtype.is_complex else integer
            return torch.full((size,), value, dtype=dtype, device=_CPU)

        memories: dict[tuple[object, ...], torch.Tensor] = {}
        sharers: dict[Operand, torch.Tensor] = {}

        def stand_in(operand: Operand) -> torch.Tensor:
            layout, memory, offset = operand
            if memory is None:
                return filled(layout.span, layout.dtype).as_strided(layout.shape, layout.strides)
            if (key := (memory, layout.dtype)) not in memories:
                memories[key] = filled(self.elements, layout.dtype)
            view = memories[key].as_strided(layout.shape, layout.strides, offset)
            return sharers.setdefault(operand, view)

        return stand_in

    def _call(
        self, kernel: Kernel, stand_in: Callable[[Operand], torch.Tensor], device: torch.device
    ) -> object:
        def thawed(value: object) -> Any:
            if type(value) is Operand:
                return stand_in(value)
            if type(value) is tuple:
                return list(map(thawed, value))
            return device if isinstance(value, torch.device) else value

        values = thawed(self.values)
        count = len(values) - len(self.keywords)
        kwargs = dict(zip(self.keywords, values[count:], strict=True))
        return kernel(
            *values[:count], **kwargs | ({"device": device} if "device" in kwargs else {})
        )

    def miniature(self) -> "Question | None":
        """The call with small sizes, which are equal, larger or smaller where the true ones are.

        None if an argument is a large size that no tensor has: it would not fit the new tensors.
        """
        sizes = sorted({n for x in self.operands() for n in x.layout.shape if n > _KEPT_SIZE})
        smaller = {size: rank for rank, size in enumerate(sizes, _KEPT_SIZE + 1)}
        unrelated = []

        def shrunk(value: object, is_size: bool) -> object:
            if type(value) is Operand:
                shape = [smaller.get(n, n) for n in value.layout.shape]
                memory = None if value.memory is None else hash(value)
                return Operand(reshaped_like(value.layout, shape), memory)
            if type(value) is tuple:
                return tuple(shrunk(item, is_size) for item in value)
            if not is_size or type(value) is not int:
                return value
            if value not in smaller and value > _LARGEST_UNRELATED_NUMBER:
                unrelated.append(value)
            return smaller.get(value, value)

        arguments = schema(self.op).arguments
        names = [a.name for a in arguments[: len(self.values) - len(self.keywords)]]
        integers = {a.name for a in arguments if "int" in str(a.type)}
        values = tuple(
            shrunk(value, name in integers)
            for name, value in zip((*names, *self.keywords), self.values, strict=True)
        )
        return None if unrelated else dataclasses.replace(self, values=values)


def reshaped_like(layout: Layout, shape: Sequence[int]) -> Layout:
    """`shape` with the dtype of `layout`, its order of dimensions and its broadcast ones."""
    if layout.is_row_major:
        return layout_for(shape, row_major_strides(shape), layout.dtype)
    strides, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda d: (layout.strides[d], shape[d] > 1, -d)):
        if layout.strides[dim]:
            strides[dim], step = step, step * max(shape[dim], 1)
    return layout_for(shape, strides, layout.dtype)
