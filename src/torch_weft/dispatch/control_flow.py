"""`cond`, `while_loop` and `scan` as one node each, or else as Python's own branches and loops."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_weft.compiler import control_flow as flows
from torch_weft.compiler.rules.ops.control_flow import CONTROL_FLOW
from torch_weft.compiler.rules.table import rule_for
from torch_weft.dispatch.bodies import (
    Argument,
    NeedsHost,
    gradients_with_history,
    is_plain,
    record,
    with_replaced,
)
from torch_weft.dispatch.recorder import recording_kernel
from torch_weft.dispatch.tensors import is_inexact, resolved
from torch_weft.graph.layout import Layout, layout_of, row_major
from torch_weft.internals.torch_names import pytree
from torch_weft.types import Args, Kernel

Tensors = Sequence[torch.Tensor]

_kernel = recording_kernel(CONTROL_FLOW, rule_for(CONTROL_FLOW))


def apply_flow(flow: flows.Flow, tensors: Tensors) -> list[torch.Tensor]:
    return _kernel(list(map(resolved, tensors)), flow)


class _Plan(NamedTuple):
    flow: flows.Flow
    gradient: flows.Flow
    operands: int  # how many of the tensors
    states: int  # how many of the last results stand for the first operands in the gradient
    on_host: Callable[..., object]  # of the tensors, for a second derivative

    def leaves_on_host(self, *tensors: torch.Tensor) -> Tensors:
        return pytree.tree_leaves(self.on_host(*tensors))


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = apply_flow(plan.flow, tensors)
        shown = len(results) - plan.states
        ctx.plan = plan
        ctx.save_for_backward(*results[shown:], *tensors)
        return tuple(results[:shown])

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        plan, saved = ctx.plan, ctx.saved_tensors
        states, tensors = saved[: plan.states], saved[plan.states :]
        if torch.is_grad_enabled():
            found = gradients_with_history(plan.leaves_on_host, tensors, given)[: plan.operands]
        else:
            found = [*apply_flow(plan.gradient, [*states, *tensors[plan.states :], *given])]
        found += [None] * (len(tensors) - len(found))
        needed = ctx.needs_input_grad[1:]
        return None, *(x if need else None for x, need in zip(found, needed, strict=True))


def _needs_gradient(tensors: Tensors) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _layouts(tensors: Tensors) -> list[Layout]:
    return [layout_of(tensor).packed for tensor in tensors]


def _require_alike(first: Sequence[Layout], second: Sequence[Layout]) -> None:
    if [(x.shape, x.dtype) for x in first] != [(x.shape, x.dtype) for x in second]:
        raise NeedsHost


def _require_plain(values: Args) -> None:
    if not all(map(is_plain, values)):
        raise NeedsHost


def _with_tail(function: Kernel, tail: Args) -> Kernel:
    """What follows is closed over, so it may hold numbers and tensors of the host."""
    return lambda *head: function(*head, *tail)


def cond(predicate: Any, on_true: Kernel, on_false: Kernel, operands: Args) -> object:
    def on_host(predicate: Any) -> object:
        return (on_true if predicate else on_false)(*operands)

    with contextlib.suppress(NeedsHost):
        _require_plain([predicate])
        closed: dict[torch.Tensor, int] = {}
        true, false = (
            record(_with_tail(function, operands), [], closed) for function in (on_true, on_false)
        )
        _require_alike(true.forward.results, false.forward.results)
        if true.structure != false.structure:
            raise NeedsHost
        tensors = [*closed, predicate]
        flow = flows.Branch([true.forward, false.forward], [x.packed for x in true.forward.results])
        if not _needs_gradient(tensors):
            return pytree.tree_unflatten(apply_flow(flow, tensors), true.structure)
        gradient = flows.BranchGradient([true.backward, false.backward], _layouts([*closed]))
        again = with_replaced(functools.partial(on_host, predicate), tensors)
        results = _Node.apply(_Plan(flow, gradient, len(closed), 0, again), *tensors)
        return pytree.tree_unflatten(results, true.structure)
    return on_host(predicate)


def while_loop(test: Kernel, turn: Kernel, state: Args, others: Args, **_: object) -> object:
    """With gradients it runs on the host: XLA cannot save the states of unknown many turns."""
    with contextlib.suppress(NeedsHost):
        _require_plain(state)
        if _needs_gradient([x for x in (*state, *others) if isinstance(x, torch.Tensor)]):
            raise NeedsHost
        closed: dict[torch.Tensor, int] = {}
        arguments = list(map(Argument.like, state))
        tested, turned = (record(_with_tail(f, others), arguments, closed) for f in (test, turn))
        _require_alike(tested.forward.results, [row_major((), torch.bool)])
        _require_alike(turned.forward.results, _layouts(state))
        if not _needs_gradient([*closed]):
            flow = flows.Loop([tested.forward, turned.forward], _layouts(state))
            return pytree.tree_unflatten(apply_flow(flow, [*state, *closed]), turned.structure)
    returned = tuple(pytree.tree_map_only(torch.Tensor, torch.Tensor.clone, list(state)))
    while test(*state, *others):
        state = pytree.tree_leaves(returned := turn(*state, *others))
    return returned


def scan(turn: Kernel, state: Tensors, sequences: Tensors, others: Args) -> object:
    def on_host() -> object:
        now, turns = state, []
        for rows in zip(*sequences, strict=True):
            results, structure = pytree.tree_flatten(turn(*now, *rows, *others))
            now = results[: len(state)]
            turns.append(results[len(state) :])
        columns = zip(*turns, strict=True)
        stacked = [None if column[0] is None else torch.stack(column) for column in columns]
        return pytree.tree_unflatten([*now, *stacked], structure)

    with contextlib.suppress(NeedsHost):
        _require_plain([*state, *sequences])
        closed: dict[torch.Tensor, int] = {}
        # A state passes gradients on to earlier turns, even if its first value needs none.
        arguments = [Argument(layout_of(x).packed, is_inexact(x)) for x in state]
        arguments += [Argument(row_major(x.shape[1:], x.dtype), x.requires_grad) for x in sequences]
        turned = record(_with_tail(turn, others), arguments, closed)
        _require_alike(turned.forward.results[: len(state)], _layouts(state))
        tensors, counts = [*state, *sequences, *closed], (len(state), len(sequences))
        stacked = [
            row_major((len(sequences[0]), *layout.shape), layout.dtype)
            for layout in (*turned.forward.results[len(state) :], *_layouts(state))
        ]
        flow = flows.Scan([turned.forward], [*_layouts(state), *stacked], *counts)
        if _needs_gradient(tensors):
            gradient = flows.ScanGradient([turned.backward], _layouts(tensors), *counts)
            plan = _Plan(flow, gradient, len(tensors), len(state), with_replaced(on_host, tensors))
            results = _Node.apply(plan, *tensors)
        else:
            results = apply_flow(flow, tensors)[: len(turned.forward.results)]
        return pytree.tree_unflatten(results, turned.structure)
    return on_host()
