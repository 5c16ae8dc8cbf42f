"""How a rule declares what a padded axis means to its operator.

A rule's `axes` is a function that is given the call on padded values, and gives its results. An
operator that treats each place along an axis by itself needs nothing done. One that mixes places
fills the padding with what does not count. The commonest cases are here.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from torch_weft.compiler.rules import schemas
from torch_weft.graph.layout import Layout
from torch_weft.graph.nodes import Call
from torch_weft.internals.torch_names import OpOverload, plain_functions, plain_kernels, schema
from torch_weft.sizes.builder import Builder, Result, ScalarAt, Unpaddable
from torch_weft.sizes.symbols import Axis, Dim, product
from torch_weft.sizes.values import Filler, Padded, aligned, dense, groupings, values_in

_OUT_OF_BOUNDS = 1 << 30
Shape = Sequence[Dim]


class PaddedCall:
    """Its arguments have `Padded` for tensors, and a `Size` for each integer that varies."""

    def __init__(
        self,
        builder: Builder,
        call: Call,
        arguments: tuple[list[Any], dict[str, Any]],
        shapes: list[Any],
        stream: ScalarAt | None,
    ) -> None:
        self.builder, self.call, self.shapes = builder, call, shapes  # those of the true results
        self._args, self._kwargs = arguments
        self._stream, self._named = stream, schemas.with_defaults(call.op, *arguments)
        self._packed: dict[Dim, Axis] = {}

    def __getitem__(self, name: str) -> Any:
        return self._named[name]

    def get(self, name: str, default: object = None) -> Any:
        return self._named.get(name, default)

    @property
    def x(self) -> Padded:
        """The first argument."""
        return next(iter(self._named.values()))

    @property
    def operands(self) -> dict[str, Padded]:
        return {name: x for name, x in self._named.items() if isinstance(x, Padded)}

    def pack(self, x: Padded, dims: Iterable[int] | None = None) -> None:
        """Along these dimensions, and all of their sizes, `run` is to see the true positions."""
        self._packed |= {x.dims[dim]: (x.dims[dim],) for dim in x.varying(dims)}

    def bounds(self, sizes: Shape) -> list[int]:
        return list(map(self.builder.bound, sizes))

    def run(
        node,
        operands: Mapping[str, Padded] | None = None,
        /,
        *,
        shapes: Sequence[Any] = (),
        dtype: torch.dtype | None = None,
        **changes: Any,
    ) -> list[Any]:
        """The operator itself at the bounds, with some arguments changed.

        `shapes` replace those of its results, and `dtype` that of the first and of those like it.
        """
        args, kwargs, call = list(node._args), dict(node._kwargs), node.call
        places = {argument.name: i for i, argument in enumerate(schema(call.op).arguments)}
        for name, value in {**(operands or {}), **changes}.items():
            if places[name] < len(args):
                args[places[name]] = value
            else:
                kwargs[name] = value
        given = [*args, *kwargs.values()]
        chosen = groupings(values_in(given)) | node._packed
        given = list(map(_results_in, aligned(given, chosen)))
        shapes = shapes or node.shapes
        layouts = [
            node._layout(x, shape, dtype) for x, shape in zip(call.outputs, shapes, strict=True)
        ]
        args, kwargs = given[: len(args)], dict(zip(kwargs, given[len(args) :], strict=True))
        made = node.builder.add(
            *node.builder.call(call.op, args, kwargs, layouts, call, node._stream)
        )
        return [
            layout
            and Padded.of(node.builder, Result(made, number), [chosen.get(n, (n,)) for n in shape])
            for number, (layout, shape) in enumerate(zip(layouts, shapes, strict=True))
        ]

    @property
    def dtype(self) -> torch.dtype:
        """Of its first result."""
        return next(filter(None, self.call.outputs)).dtype

    def _layout(
        self, true: Layout | None, shape: Shape, dtype: torch.dtype | None
    ) -> Layout | None:
        if true is None:
            return None
        order = true.order if len(shape) == len(true.shape) else range(len(shape))
        return dense(
            self.bounds(shape), order, dtype if dtype and true.dtype is self.dtype else true.dtype
        )


def _results_in(arg: Any) -> Any:
    if isinstance(arg, list):
        return list(map(_results_in, arg))
    return arg.result() if isinstance(arg, Padded) else arg


Results = Sequence[Padded | None]
Axes = Callable[[PaddedCall], Results]


def refuse_if(condition: object) -> None:
    if condition:
        raise Unpaddable


def refuse_unequal(x: Padded, y: Padded, but: int | None = None) -> None:
    """For an operator that takes only as much of `x` as `y` has."""
    refuse_if(x.ndim != y.ndim or not x.ndim)
    for dim in {*x.varying(), *y.varying()} - {but if but is None else but % x.ndim}:
        refuse_if(x.dims[dim] != y.dims[dim])


def apart(node: PaddedCall) -> Results:
    """No place is mixed with another. It is the default of a pointwise rule."""
    return apart_on_ones(node) if node.call.can_fail else node.run()


def apart_on_ones(node: PaddedCall) -> Results:
    """For a pointwise operator that checks its operands, or that loops for as long as they say."""
    return node.run({name: x.filled(1) for name, x in node.operands.items()})


def dims_of(node: PaddedCall) -> list[int]:
    """Those that the argument `dim` names. None, or none, means all."""
    dim = node.get("dim")
    return [dim] if isinstance(dim, int) else dim or list(range(node.x.ndim))


def along_dim(filler: Filler, is_ordered: bool = False) -> Axes:
    """It mixes its operands along `dim`, and `filler` does not count. It may care for positions."""

    def axes(node: PaddedCall) -> Results:
        dims = dims_of(node)
        if is_ordered:
            refuse_if(len(dims) > 1 and node.x.varying(dims[1:]))
            node.pack(node.x, dims)
        return node.run({name: x.filled(filler, dims) for name, x in node.operands.items()})

    return axes


def not_along_dim(node: PaddedCall) -> Results:
    """Only the dimensions that `dim` does not name may vary."""
    refuse_if(any(x.varying(dims_of(node)) for x in node.operands.values()))
    return node.run()


def rank_of(node: PaddedCall) -> int:
    """Of an operator with a name like `avg_pool2d`."""
    return next(rank for rank in (1, 2, 3) if f"{rank}d" in str(node.call.op))


def batched(fixed: int | None = None) -> Axes:
    """So many last dimensions, or its rank, may not vary. It treats the other places apart."""

    def axes(node: PaddedCall) -> Results:
        inner = fixed or rank_of(node)
        refuse_if(any(x.varying(range(-inner, 0)) for x in node.operands.values()))
        refuse_if(any(not isinstance(product(shape[-inner:]), int) for shape in node.shapes))
        sizes = node.get("input_size")
        return node.run(input_size=node.bounds(sizes)) if sizes else node.run()

    return axes


def swept_shape(op: OpOverload, *args: Any) -> list[int]:
    """Of the first result of an operator with a sliding window, on operands at their bounds."""
    refuse_if(not all(isinstance(n, int) for arg in args if type(arg) is list for n in arg))
    with plain_kernels(), plain_functions():
        given = [
            torch.empty(x.layout.shape, device="meta") if isinstance(x, Padded) else x for x in args
        ]
        results = op(*given)
    return list((results if isinstance(results, torch.Tensor) else results[0]).shape)


def to_sizes(x: Padded, shape: Shape, dims: Iterable[int]) -> Padded:
    """Cut or extended along these dimensions, to their bounds in `shape`."""
    for dim in dims:
        x.builder.suggest_bound(shape[dim], x.layout.shape[dim])
        x = x.resized(dim, shape[dim])
    return x


def checked(index: Padded, size: Dim, wraps: bool = False) -> Padded:
    """An index that is beyond the true `size` is beyond its bound too, so that its check fails."""
    index = index.to(torch.int64)
    if wraps:
        index = (index < 0).select(index + index.number(size), index)
    return index.masked((index < 0) | (index >= index.number(size)), _OUT_OF_BOUNDS)


def for_reading(
    node: PaddedCall, x: Padded, dim: int, index: Padded, wraps: bool = False
) -> Padded:
    """An index into `x` whose own padding passes every check."""
    refuse_if(not x.layout.numel)
    node.pack(x, [dim])
    return (checked(index, x.dims[dim], wraps) if x.varying([dim]) else index).filled(0)


def with_spare_slice(
    x: Padded, dim: int, index: Padded, wraps: bool = False
) -> tuple[Padded, Padded]:
    """For writing: `x` with one slice more, and an index whose padding points there."""
    refuse_if(not x.ndim)
    spare = x.layout.shape[dim]
    return x.resized(dim, spare + 1), checked(index, x.dims[dim], wraps).filled(spare)
