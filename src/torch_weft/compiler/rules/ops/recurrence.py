"""A recurrent layer in one direction, as one loop forward and one backward.

The product with the inputs is taken before the loop, and the weights' gradients after it. The
arithmetic is written once, for JAX's arrays and for PyTorch's tensors.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_weft.compiler.rules.axes import PaddedCall, Results, refuse_if
from torch_weft.compiler.rules.dtypes import widen, widen_tensor
from torch_weft.compiler.rules.ops.matmul import product
from torch_weft.compiler.rules.table import aten, rule
from torch_weft.internals.lazy_jax import jax, jnp, lax

_ARGUMENTS = (
    "Tensor gates, Tensor hidden, Tensor cell, Tensor weight, Tensor? bias, Tensor? projection,"
    " Tensor? live, str kind, bool reverse"
)
torch.library.define("weft::recurrence", f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)")
torch.library.define(
    "weft::recurrence_backward",
    "(Tensor grad_hiddens, Tensor grad_cells, Tensor hiddens, Tensor cells, Tensor hidden_gates,"
    f" {_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
RECURRENCE = torch.ops.weft.recurrence.default
RECURRENCE_BACKWARD = torch.ops.weft.recurrence_backward.default

_MANY_ROWS = 32
Values = Any  # an array or a tensor
# (of the new hidden state, of the new cell) -> those of the two gates, the hidden state, the cell
Pull = Callable[[Values, Values], tuple[Values, ...]]


class _Library(NamedTuple):
    sigmoid: Callable[..., Values]
    tanh: Callable[..., Values]
    where: Callable[..., Values]
    zeros_like: Callable[..., Values]
    join: Callable[..., Values]
    product: Callable[..., Values]
    widen: Callable[..., Values]
    store: Callable[..., Values]
    scan: Callable[..., Any]


def _parts(x: Values, count: int) -> list[Values]:
    size = x.shape[1] // count
    return [x[:, index * size : (index + 1) * size] for index in range(count)]


def _lstm(
    lib: _Library, x: Values, h: Values, _: Values, cell: Values
) -> tuple[Values, Values, Pull]:
    gates = _parts(x + h, 4)
    admit, keep, emit = (lib.sigmoid(gates[index]) for index in (0, 1, 3))
    new = lib.tanh(gates[2])
    squashed = lib.tanh(new_cell := keep * cell + admit * new)

    def pull(of_hidden: Values, of_cell: Values) -> tuple[Values, ...]:
        total = of_cell + of_hidden * emit * (1 - squashed * squashed)
        parts = [
            total * new * admit * (1 - admit),
            total * cell * keep * (1 - keep),
            total * admit * (1 - new * new),
            of_hidden * squashed * emit * (1 - emit),
        ]
        return (of_gates := lib.join(parts, 1)), of_gates, 0, total * keep

    return emit * squashed, new_cell, pull


def _gru(
    lib: _Library, x: Values, h: Values, old: Values, cell: Values
) -> tuple[Values, Values, Pull]:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = _parts(x, 3), _parts(h, 3)
    reset, keep = lib.sigmoid(x_reset + h_reset), lib.sigmoid(x_keep + h_keep)
    new = lib.tanh(x_new + reset * h_new)

    def pull(of_hidden: Values, of_cell: Values) -> tuple[Values, ...]:
        of_new = of_hidden * (1 - keep) * (1 - new * new)
        both = of_new * h_new * reset * (1 - reset), of_hidden * (old - new) * keep * (1 - keep)
        of_x, of_h = (lib.join([*both, last], 1) for last in (of_new, of_new * reset))
        return of_x, of_h, of_hidden * keep, of_cell

    return new + keep * (old - new), cell, pull


def _tanh(
    lib: _Library, x: Values, h: Values, _: Values, cell: Values
) -> tuple[Values, Values, Pull]:
    new = lib.tanh(x + h)
    return new, cell, lambda of_new, of_cell: (*[of_new * (1 - new * new)] * 2, 0, of_cell)


def _relu(
    lib: _Library, x: Values, h: Values, _: Values, cell: Values
) -> tuple[Values, Values, Pull]:
    is_off = x + h <= 0
    new = lib.where(is_off, 0, x + h)
    return new, cell, lambda of_new, of_cell: (*[lib.where(is_off, 0, of_new)] * 2, 0, of_cell)


_CELLS = {"lstm": _lstm, "gru": _gru, "rnn_tanh": _tanh, "rnn_relu": _relu}


def _widened(lib: _Library, tensors: Sequence[Values]) -> list[Values]:
    return [x if x is None else lib.widen(x) for x in tensors]


def _linear(lib: _Library, x: Values, weight: Values) -> Values:
    """The CPU repacks a right factor at every step, which only many rows repay."""
    is_few = isinstance(x.shape[0], int) and len(x) < _MANY_ROWS
    return lib.product(weight, x.T).T if is_few else lib.product(x, weight.T)


def _forward(lib: _Library, *arguments: Any) -> Sequence[Values]:
    """The states after each step. Where `live` is false, a sequence has ended or not yet begun."""
    *tensors, live, kind, reverse = arguments
    gates, hidden, cell, weight, bias, projection = _widened(lib, tensors)

    def step(state: Values, rows: Values) -> tuple[Values, Values]:
        (old, _), (x, is_live) = state, rows
        h = _linear(lib, old, weight)
        h = h if bias is None else h + bias
        new, new_cell, _ = _CELLS[kind](lib, x, h, *state)
        new = new if projection is None else lib.product(new, projection.T)
        if is_live is not None:
            new, new_cell = lib.where(is_live, new, old), lib.where(is_live, new_cell, state[1])
        return (new, new_cell), (new, new_cell, h)

    return lib.scan(step, (hidden, cell), (gates, live), reverse=reverse)[1]


def _backward(lib: _Library, *arguments: Any) -> Sequence[Values]:
    *tensors, live, kind, reverse = arguments
    of_hiddens, of_cells, hiddens, cells, hidden_gates, gates, *rest = _widened(lib, tensors)
    hidden, cell, weight, _, projection = rest
    transposed = lib.store(weight.T)
    olds, old_cells = (
        lib.join([states[1:], first[None]] if reverse else [first[None], states[:-1]], 0)
        for first, states in ((hidden, hiddens), (cell, cells))
    )

    def step(later: Values, rows: Values) -> tuple[Values, Values]:
        of_hidden, of_cell, is_live, *operands = rows
        own = passed = of_hidden + later[0], of_cell + later[1]
        if is_live is not None:
            own = tuple(lib.where(is_live, x, 0) for x in passed)
        new, _, pull = _CELLS[kind](lib, *operands)
        of_new = own[0] if projection is None else lib.product(own[0], projection)
        of_x, of_h, of_old, of_old_cell = pull(of_new, own[1])
        earlier = _linear(lib, of_h, transposed) + of_old, of_old_cell
        if is_live is not None:
            earlier = tuple(map(functools.partial(lib.where, is_live), earlier, passed))
        projected = () if projection is None else (own[0], new)
        return earlier, (of_x, of_h) if kind == "gru" else (of_x, *projected)

    def summed(left: Values, right: Values) -> Values:
        return lib.product(left.reshape(-1, left.shape[2]).T, right.reshape(-1, right.shape[2]))

    zeros = lib.zeros_like(hidden), lib.zeros_like(cell)
    rows = of_hiddens, of_cells, live, gates, hidden_gates, olds, old_cells
    first, (of_gates, *others) = lib.scan(step, zeros, rows, reverse=not reverse)
    of_projection = weight[:0] if projection is None else summed(*others[-2:])
    of_hidden_gates = others[0] if kind == "gru" else of_gates
    of_bias = of_hidden_gates.reshape(-1, len(weight)).sum(0)
    return of_gates, *first, summed(of_hidden_gates, olds), of_bias, of_projection


def _in_jax() -> _Library:
    return _Library(
        jax.nn.sigmoid,
        jnp.tanh,
        jnp.where,
        jnp.zeros_like,
        jnp.concatenate,
        product,
        widen,
        lax.optimization_barrier,
        lax.scan,
    )


def _scan_with_torch(step: Any, state: Values, sequences: Sequence[Values], reverse: bool) -> Any:
    order, turns = slice(None, None, -1 if reverse else 1), []
    columns = ([None] * len(sequences[0]) if x is None else x.unbind() for x in sequences)
    for rows in list(zip(*columns, strict=True))[order]:
        state, results = step(state, rows)
        turns.append(results)
    return state, [torch.stack(column) for column in zip(*turns[order], strict=True)]


_IN_TORCH = _Library(
    torch.sigmoid,
    torch.tanh,
    torch.where,
    torch.zeros_like,
    torch.cat,
    torch.mm,
    widen_tensor,
    torch.Tensor.contiguous,
    _scan_with_torch,
)


def recur_with_torch(*arguments: Any) -> tuple[torch.Tensor, ...]:
    return tuple(x.to(arguments[0].dtype) for x in _forward(_IN_TORCH, *arguments))


def _backward_with_torch(*arguments: Any) -> tuple[torch.Tensor, ...]:
    return tuple(x.to(arguments[0].dtype, copy=True) for x in _backward(_IN_TORCH, *arguments))


torch.library.impl("weft::recurrence", "CompositeExplicitAutograd", recur_with_torch)
torch.library.impl("weft::recurrence_backward", "CompositeExplicitAutograd", _backward_with_torch)


def _infer(gates: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
    return [gates.new_empty(len(gates), *x.shape) for x in (*arguments[:2], gates[0])]


def _infer_backward(*arguments: Any) -> list[torch.Tensor]:
    gates, hidden, cell, weight, _, projection = arguments[5:11]
    last = weight[:0] if projection is None else projection
    return [gates.new_empty(x.shape) for x in (gates, hidden, cell, weight, weight[:, 0], last)]


def _axes(node: PaddedCall) -> Results:
    """In the padding a sequence is not live, so its state passes through."""
    gates, live = node["gates"], node["live"]
    refuse_if(node["weight"].varying())
    changes = {name: x.filled(0) for name, x in node.operands.items()}
    if gates.varying([0]):
        node.pack(gates, [0])
        is_true = gates.padding([0]).elementwise(aten.logical_not.default)
        changes["live"] = changes["live"] * is_true if live else is_true
        for states, first in (("hiddens", "hidden"), ("cells", "cell")):
            if states in changes:  # the one before the first, for a loop in reverse
                changes[states] = is_true.select(changes[states], changes[first])
    return node.run(changes)


@rule(RECURRENCE, infer=_infer, probe=False, axes=_axes)
def recurrence(*arguments: Any) -> Sequence[Values]:
    return _forward(_in_jax(), *arguments)


@rule(RECURRENCE_BACKWARD, infer=_infer_backward, probe=False, axes=_axes)
def recurrence_backward(*arguments: Any) -> Sequence[Values]:
    return _backward(_in_jax(), *arguments)
