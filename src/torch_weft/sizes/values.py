"""A value of a padded graph. Its padding may hold anything, until it is filled."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_weft.graph.layout import Layout, layout_for, row_major, row_major_strides
from torch_weft.graph.nodes import Builtin, builtin_call
from torch_weft.graph.views import read_call
from torch_weft.internals.torch_names import OpOverload
from torch_weft.sizes.builder import SIZE_DTYPE, Builder, Result, ScalarAt, Unpaddable
from torch_weft.sizes.positions import PADDED_POSITIONS, TAKE, TRUE_POSITIONS
from torch_weft.sizes.symbols import (
    Axis,
    Dim,
    Size,
    axis_of,
    coefficient_of,
    divided_up,
    product,
    quotient,
)

aten = torch.ops.aten


class Extreme(enum.Enum):
    """A filler that depends on the dtype."""

    LOWEST, HIGHEST = -1, 1

    def of(self, dtype: torch.dtype) -> float:
        if dtype.is_floating_point:
            return self.value * math.inf
        if dtype is torch.bool:
            return self is Extreme.HIGHEST
        return torch.iinfo(dtype).max if self is Extreme.HIGHEST else torch.iinfo(dtype).min


Filler = float | Extreme | ScalarAt


def dense(shape: Sequence[int], order: Sequence[int], dtype: torch.dtype) -> Layout:
    """With its dimensions in memory in this order."""
    strides = row_major_strides([shape[dim] for dim in order])
    return layout_for(shape, [strides[order.index(dim)] for dim in range(len(shape))], dtype)


def is_fixed(axis: Axis) -> bool:
    return isinstance(axis[-1], int)


@dataclass(frozen=True, eq=False)
class Padded:
    """A view of a result, as a tensor is of a storage. It becomes a node once it is read."""

    builder: Builder
    storage: Result
    layout: Layout  # at the bounds
    axes: tuple[Axis, ...]
    offset: int = 0

    @classmethod
    def of(cls, builder: Builder, result: Result, axes: Iterable[Axis] | None = None) -> Padded:
        axes = [(size,) for size in result.layout.shape] if axes is None else axes
        return cls(builder, result, result.layout, tuple(axes))

    @property
    def dims(self) -> list[Dim]:
        return list(map(product, self.axes))

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype

    def varying(self, dims: Iterable[int] | None = None) -> list[int]:
        """Those of these dimensions, or of all, that have padding."""
        chosen = range(self.ndim) if dims is None or not self.ndim else dims
        return sorted({dim % self.ndim for dim in chosen if not is_fixed(self.axes[dim])})

    def result(self) -> Result:
        if self.layout is self.storage.layout and not self.offset:
            return self.storage
        if not self.layout.numel:
            return blank(self.builder, self.layout.shape, self.dtype).storage
        call = read_call(self.storage.layout, self.layout, self.offset)
        return self.builder.share(call, [self.storage], [self.offset])

    def then(
        self,
        op: OpOverload,
        *args: Any,
        axes: Iterable[Axis] | None = None,
        dtype: torch.dtype | None = None,
        order: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> Padded:
        """The one result of `op`, which is like this value unless told otherwise."""
        axes = self.axes if axes is None else tuple(axes)
        if order is None:
            is_alike = len(axes) == self.ndim and not self.layout.is_broadcast
            order = self.layout.order if is_alike else range(len(axes))
        shape = [self.builder.bound(product(axis)) for axis in axes]
        layout = dense(shape, order, dtype or self.dtype)
        if op in (aten._to_copy.default, aten.sum.dim_IntList):
            kwargs["dtype"] = layout.dtype
        given = [x.result() if isinstance(x, Padded) else x for x in args]
        result = self.builder.share(*self.builder.call(op, given, kwargs, [layout]))
        return Padded.of(self.builder, result, axes)

    # Views

    def stored(self, order: Sequence[int]) -> Padded:
        """As all of a result, whose dimensions lie in memory in this order."""
        is_whole = self.layout is self.storage.layout and not (self.offset or self._is_view_node)
        if is_whole and self.layout.order == dense(self.layout.shape, order, self.dtype).order:
            return self
        return self.then(aten.clone.default, self, order=order)

    @property
    def _is_view_node(self) -> bool:
        return self.storage.node.call.op is Builtin.READ_VIEW

    def _viewable(self) -> Padded:
        """A view that is already a node has no memory of its own to be viewed."""
        return self.then(aten.clone.default, self) if self._is_view_node else self

    def _view(self, axes: Sequence[Axis], strides: Sequence[int], shift: int = 0) -> Padded:
        shape = [self.builder.bound(product(axis)) for axis in axes]
        # A dimension of size 1 gets the stride that it has in a dense layout.
        moving = layout_for(shape, strides, self.dtype)
        usual = dense(shape, moving.order, self.dtype).strides
        strides = [
            own if n > 1 else other for n, own, other in zip(shape, strides, usual, strict=True)
        ]
        layout = layout_for(shape, strides, self.dtype)
        return dataclasses.replace(
            self, layout=layout, axes=tuple(axes), offset=self.offset + shift
        )

    def permute(self, order: Sequence[int]) -> Padded:
        x = self._viewable()
        return x._view([x.axes[dim] for dim in order], [x.layout.strides[dim] for dim in order])

    def spread(self, places: Sequence[int], axes: Sequence[Axis]) -> Padded:
        """Its dimensions go to these places among `axes`, and it is repeated along the others."""
        x, axes, strides = self._viewable(), list(axes), [0] * len(axes)
        for dim, place in enumerate(places):
            if x.axes[dim] != (1,):
                axes[place], strides[place] = x.axes[dim], x.layout.strides[dim]
        return x._view(axes, strides)

    def along(self, dim: int, ndim: int) -> Padded:
        """A vector, as it broadcasts along one dimension of so many."""
        return self.spread([dim % ndim], [(1,)] * ndim)

    def _split(self, axes: Sequence[Axis]) -> Padded:
        """The same elements in the same order, at the bounds."""
        shape = [self.builder.bound(product(axis)) for axis in axes]
        x = self._viewable()
        if (strides := _strides_for(x.layout, shape)) is None:
            x, strides = x.stored(range(x.ndim)), row_major_strides(shape)
        return x._view(axes, strides)

    def reshape(self, dims: Sequence[Dim]) -> Padded:
        factors = axis_of(factor for axis in self.axes for factor in axis)
        if not self.layout.numel:
            return blank(self.builder, dims, self.dtype)
        if (axes := divided_up(factors, dims)) is not None:
            return self._split(axes)
        return self._split([factors]).regrouped(0, axis_of(dims))._split(packed(dims))

    def sliced(self, dim: int, size: Dim, start: Dim = 0, step: Dim = 1) -> Padded:
        if size == self.dims[dim] and (start, step) == (0, 1):
            return self
        held = self.layout.shape[dim]
        if step == 1 and self.varying([dim]) and len(self.axes[dim]) == 1:
            self.builder.suggest_bound(size, held)
        if (
            isinstance(start, int)
            and isinstance(step, int)
            and len(self.axes[dim]) == 1
            and start + (self.builder.bound(size) - 1) * step < held
        ):
            x = self._viewable()
            strides = list(x.layout.strides)
            shift, strides[dim] = start * strides[dim], strides[dim] * step
            return x._view(replaced(x.axes, dim, (size,)), strides, shift)
        positions = true_positions(self.builder, (size,))
        positions = positions if step == 1 else positions * self.number(step)
        return self.taken(dim, positions + self.number(start) if start else positions)

    # Moving elements

    def taken(self, dim: int, positions: Padded) -> Padded:
        """The slices at these true positions. Any that is not there comes from the padding."""
        if len(self.axes[dim]) > 1:
            positions = positions.renumbered(PADDED_POSITIONS, self.axes[dim])
        return self.then(
            TAKE, self, dim, positions, axes=replaced(self.axes, dim, positions.axes[0])
        )

    def renumbered(self, op: OpOverload, axis: Axis) -> Padded:
        """These positions along `axis`, as `TRUE_POSITIONS` or as `PADDED_POSITIONS`."""
        return self.then(op, self, self.builder.sizes(axis), list(map(self.builder.bound, axis)))

    def placed(self, dim: int, axis: Axis, start: object, step: Dim) -> tuple[Padded, Padded]:
        """Its slices, spaced out along a longer `axis`, and the mask of what lies between them."""
        places, size = true_positions(self.builder, axis) - start, self.dims[dim]
        # Each step is a row, of which only the first place is kept.
        steps = self.builder.sizes([size, step]), [self.builder.bound(size), 1]
        places = places.then(PADDED_POSITIONS, places, *steps)
        return self.taken(dim, places), (places < 0).along(dim, self.ndim)

    def regrouped(self, dim: int, axis: Axis) -> Padded:
        """The same, with the padding of one dimension placed as `axis` has it."""
        dim, old = dim % self.ndim, self.axes[dim]
        if old == axis:
            return self
        is_uniform = not self.layout.strides[dim] or self.storage.node.call.op is Builtin.BLANK
        if is_uniform and product(old) == product(axis):
            return dataclasses.replace(self, axes=replaced(self.axes, dim, axis))
        row = math.gcd(coefficient_of(old[-1]), coefficient_of(axis[-1]))
        if row == 1:
            return self.taken(dim, true_positions(self.builder, axis))
        rows, wanted = (axis_of([*a[:-1], quotient(a[-1], row) or 1]) for a in (old, axis))
        by_rows = self._split([*self.axes[:dim], rows, (row,), *self.axes[dim + 1 :]])
        return by_rows.regrouped(dim, wanted)._split(replaced(self.axes, dim, axis))

    def packed(self, dims: Iterable[int] | None = None) -> Padded:
        """So that positions along these dimensions are the true ones."""
        x = self
        for dim in self.varying(dims):
            x = x.regrouped(dim, (x.dims[dim],))
        return x

    def resized(self, dim: int, size: Dim, filler: Filler = 0) -> Padded:
        """Cut or extended at its end, to the bound of `size`. No true element moves."""
        dim %= self.ndim
        x, missing = self.packed([dim]), self.builder.bound(size) - self.layout.shape[dim]
        axes = replaced(x.axes, dim, (size,))
        if missing > 0:
            widths = [0, 0] * (self.ndim - 1 - dim) + [0, missing]
            return x.then(
                aten.constant_pad_nd.default, x, widths, _resolved(filler, x.dtype), axes=axes
            )
        if not missing:
            return dataclasses.replace(x, axes=axes)
        x = x._viewable()
        return x._view(axes, x.layout.strides)

    # The padding

    def padding(self, dims: Iterable[int] | None = None) -> Padded:
        """True where it is padding along one of these dimensions, of which one must vary."""
        masks = [
            (true_positions(self.builder, self.axes[dim]) < 0).along(dim, self.ndim)
            for dim in self.varying(dims)
        ]
        return functools.reduce(Padded.__or__, masks)

    def filled(self, filler: Filler, dims: Iterable[int] | None = None) -> Padded:
        """With `filler` in the padding of these dimensions, or of all."""
        if not (dims := self.varying(dims)) or not self.layout.numel:
            return self
        return self.masked(self.padding(dims), filler)

    def masked(self, mask: Padded, filler: Filler) -> Padded:
        return self.elementwise(aten.masked_fill.Scalar, mask, _resolved(filler, self.dtype))

    def number(self, dim: Dim) -> Padded | int:
        """Its true value, as an operand."""
        if isinstance(dim, Size):
            return Padded.of(self.builder, self.builder.sizes([dim]))._split([])
        return dim

    def count(self, dims: Iterable[int] | None = None) -> Padded | int:
        """Of the true elements along these dimensions, or all."""
        return self.number(product(self.dims if dims is None else [self.dims[d] for d in dims]))

    # Arithmetic

    def elementwise(self, op: OpOverload, *others: Any, dtype: torch.dtype | None = None) -> Padded:
        """Its result has this value's dtype, unless told otherwise."""
        args = aligned([self, *others])
        values = [x for x in args if isinstance(x, Padded)]
        widest = max(values, key=lambda x: (x.layout.numel, x.ndim))
        axes: list[Axis] = [(1,)] * max(x.ndim for x in values)
        for x in values:
            for dim in range(-x.ndim, 0):
                axes[dim] = axes[dim] if x.axes[dim] == (1,) else x.axes[dim]
        return widest.then(op, *args, axes=axes, dtype=dtype or self.dtype)

    def to(self, dtype: torch.dtype) -> Padded:
        return self if dtype is self.dtype else self.then(aten._to_copy.default, self, dtype=dtype)

    def widened(self) -> Padded:
        return self.to(torch.promote_types(self.dtype, torch.float32))

    def sum(self, dims: Sequence[int]) -> Padded:
        """Of the true elements. The dimensions stay, with size 1."""
        x, dims = self.filled(0, dims), [dim % self.ndim for dim in dims]
        axes = [(1,) if dim in dims else axis for dim, axis in enumerate(x.axes)]
        return x.then(aten.sum.dim_IntList, x, dims, True, axes=axes) if dims else x

    def mean(self, dims: Sequence[int]) -> Padded:
        return self.sum(dims) / self.count(dims)

    def __add__(self, other: object) -> Padded:
        return self.elementwise(aten.add.Tensor, other)

    def __sub__(self, other: object) -> Padded:
        return self.elementwise(aten.sub.Tensor, other)

    def __mul__(self, other: object) -> Padded:
        return self.elementwise(aten.mul.Tensor, other)

    def __truediv__(self, other: object) -> Padded:
        return self.elementwise(aten.div.Tensor, other)

    def __or__(self, other: Padded) -> Padded:
        return self.elementwise(aten.bitwise_or.Tensor, other)

    def __lt__(self, other: object) -> Padded:
        op = aten.lt.Tensor if isinstance(other, Padded) else aten.lt.Scalar
        return self.elementwise(op, other, dtype=torch.bool)

    def __ge__(self, other: object) -> Padded:
        op = aten.ge.Tensor if isinstance(other, Padded) else aten.ge.Scalar
        return self.elementwise(op, other, dtype=torch.bool)

    def __gt__(self, other: float) -> Padded:
        return self.elementwise(aten.gt.Scalar, other, dtype=torch.bool)

    def select(self, chosen: Padded, otherwise: Padded) -> Padded:
        """This value is the condition."""
        return self.elementwise(aten.where.self, chosen, otherwise, dtype=chosen.dtype)


def packed(dims: Iterable[Dim]) -> list[Axis]:
    return [(dim,) for dim in dims]


def replaced(axes: Sequence[Axis], dim: int, axis: Axis) -> tuple[Axis, ...]:
    return tuple(axis if index == dim % len(axes) else old for index, old in enumerate(axes))


def blank(builder: Builder, dims: Sequence[Dim], dtype: torch.dtype) -> Padded:
    layout = row_major(list(map(builder.bound, dims)), dtype)
    call = builtin_call(Builtin.BLANK, (), layout)
    return Padded.of(builder, builder.share(call, []), packed(dims))


def true_positions(builder: Builder, axis: Axis) -> Padded:
    """Of each element along such an axis, and -1 in its padding."""
    count = builder.bound(product(axis))
    options = {"dtype": SIZE_DTYPE, "device": None}
    call = builder.call(aten.arange.default, [count], options, [row_major([count], SIZE_DTYPE)])
    places = Padded.of(builder, builder.share(*call), [axis])
    return places if is_fixed(axis) else places.renumbered(TRUE_POSITIONS, axis)


def _resolved(filler: Filler, dtype: torch.dtype) -> object:
    if isinstance(filler, float) and not (math.isfinite(filler) or dtype.is_floating_point):
        raise Unpaddable
    return filler.of(dtype) if isinstance(filler, Extreme) else filler


def values_in(args: Iterable[Any]) -> list[Padded]:
    lists = (arg if isinstance(arg, list) else [arg] for arg in args)
    return [item for items in lists for item in items if isinstance(item, Padded)]


def groupings(values: Iterable[Padded]) -> dict[Dim, Axis]:
    """For each size, the axis that the largest of these values has for it."""

    def cost(x: Padded) -> int:
        return min(x.layout.numel, x.storage.layout.numel) * (
            x.storage.node.call.op is not Builtin.BLANK
        )

    return {product(axis): axis for x in sorted(values, key=cost) for axis in x.axes}


def aligned(args: Sequence[Any], chosen: dict[Dim, Axis] | None = None) -> list[Any]:
    """So that dimensions of one size have their padding in the same places."""
    chosen = groupings(values_in(args)) if chosen is None else chosen

    def align(x: Any) -> Any:
        if isinstance(x, list):
            return list(map(align, x))
        for dim in x.varying() if isinstance(x, Padded) else ():
            x = x.regrouped(dim, chosen[x.dims[dim]])
        return x

    return list(map(align, args))


def _strides_for(layout: Layout, shape: Sequence[int]) -> Sequence[int] | None:
    """With which the same memory has another shape, if there are any."""
    runs: list[list[int]] = []  # of evenly spaced elements, innermost first: length and stride
    for size, stride in zip(layout.shape[::-1], layout.strides[::-1], strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1][0] *= size
        elif size > 1:
            runs.append([size, stride])
    strides = []
    for size in shape[::-1]:
        if size > 1 and runs[0][0] % size:
            return None
        strides.append(runs[0][1] if size > 1 else 0)
        if size > 1:
            runs[0] = [runs[0][0] // size, runs[0][1] * size]
            runs = runs[runs[0][0] == 1 :]
    return strides[::-1]
