"""Records the function of a branch or a loop, and its gradient, on a tape of their own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from torch_weft.compiler.control_flow import Body
from torch_weft.dispatch.tensors import (
    DEVICE_TYPE,
    cell_of,
    is_weft,
    locate,
    resolved,
    tensor_over,
)
from torch_weft.graph.layout import Layout, layout_of
from torch_weft.graph.nodes import Call, Graph
from torch_weft.graph.tape import Cell, Tape
from torch_weft.internals.ecosystem_names import HigherOrderOperator, has_storage
from torch_weft.internals.torch_names import pytree
from torch_weft.runtime.buffers import Buffer
from torch_weft.runtime.ranks import members_of
from torch_weft.scheduling.session import session
from torch_weft.types import Args, Kernel, Kwargs, Scalar

_Work = tuple[Graph, Sequence[Sequence[Scalar]]]


class NeedsHost(BaseException):
    """The function is more than a graph can be. No `except Exception` in it may catch this."""


def _needs_host(*_: object) -> NoReturn:
    raise NeedsHost


def is_plain(value: object) -> bool:
    """A dense tensor on the device, in no wrapper."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    assert isinstance(value, torch.Tensor)
    return is_weft(value) and value.layout == torch.strided and has_storage(value)


class Argument(NamedTuple):
    layout: Layout
    requires_grad: bool

    @classmethod
    def like(cls, tensor: torch.Tensor) -> "Argument":
        return cls(layout_of(tensor).packed, tensor.requires_grad)


class Recorded(NamedTuple):
    forward: Body
    backward: Body  # (*inputs, *the results' gradients) -> the inputs' gradients
    structure: pytree.TreeSpec  # of the results


class _PureTape(Tape):
    """Reads its own inputs alone, and writes to none of them."""

    def stand_in(self, argument: Argument) -> torch.Tensor:
        cell = Cell(argument.layout, None, Buffer(argument.layout))
        super().contents(cell)
        return tensor_over(cell, argument.layout).requires_grad_(argument.requires_grad)

    def contents(self, cell: Cell) -> int:
        if cell.slot is None and cell.buffer is not None:
            raise NeedsHost
        return super().contents(cell)

    def assign(self, cell: Cell, layout: Layout, slot: int) -> None:
        if cell.buffer is not None:
            raise NeedsHost
        super().assign(cell, layout, slot)

    def try_whole_update(
        self, call: Call, operands: list[int], scalars: list[Scalar], cell: Cell
    ) -> bool:
        return cell.buffer is None and super().try_whole_update(call, operands, scalars, cell)

    def work_behind(self, results: Sequence[torch.Tensor]) -> _Work:
        outputs = tuple([self.read(*locate(resolved(result))) for result in results])
        segment = self.segment([])
        if any((cell := x.cell()) and cell.buffer is not x.buffer for x in self.inputs):
            raise NeedsHost  # the host has copied into it
        if any(call.is_random or members_of(call) for call in segment.graph.calls):
            raise NeedsHost
        return segment.graph._replace(outputs=outputs), segment.scalars


class _Replacing(TorchFunctionMode):
    def __init__(self, replacements: dict[torch.Tensor, torch.Tensor]) -> None:
        super().__init__()
        self.replacements = replacements

    def __torch_function__(
        self, function: Kernel, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        args, keywords = pytree.tree_map_only(torch.Tensor, self.replace, (args, kwargs or {}))
        return function(*args, **keywords)

    def replace(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.replacements.get(tensor, tensor)

    def call(self, function: Kernel, *args: object) -> object:
        with self:
            returned = function(*args)
        return pytree.tree_map_only(torch.Tensor, self.replace, returned)


def with_replaced(function: Callable[[], object], tensors: Sequence[torch.Tensor]) -> Kernel:
    """`function`, of tensors that it is to use in the place of these."""
    if _liftings:  # `tensors` are then not those that it names
        return _needs_host
    return lambda *others: _Substituting(dict(zip(tensors, others, strict=True))).call(function)


class _Substituting(_Replacing):
    """Also in the functions that a nested flow is given, where PyTorch has left the mode."""

    def __torch_function__(
        self, function: Kernel, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if isinstance(function, HigherOrderOperator):
            args = [functools.partial(self.call, x) if callable(x) else x for x in args]
        return super().__torch_function__(function, types, args, kwargs)


class _Lifting(_Replacing):
    """Puts an input of the tape in the place of each tensor that a function closes over."""

    def __init__(self, tape: _PureTape) -> None:
        super().__init__({})
        self._tape = tape
        self._unwritten: set[Cell] = set()  # made in the function, though they have no slot

    def __torch_function__(self, *args: Any, **kwargs: Any) -> object:
        result = super().__torch_function__(*args, **kwargs)
        for cell in map(cell_of, filter(is_plain, pytree.tree_leaves(result))):
            if cell.slot is None and cell.buffer is None:
                self._unwritten.add(cell)
        return result

    def replace(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor not in self.replacements and is_plain(tensor):
            cell = cell_of(tensor)
            if cell.slot is None and cell not in self._unwritten:
                self.replacements[tensor] = self._tape.stand_in(Argument.like(tensor))
        return super().replace(tensor)


_liftings: list[_Lifting] = []  # of the functions that are being recorded, under the session's lock


def record(
    function: Kernel, arguments: Sequence[Argument], closed: dict[torch.Tensor, int]
) -> Recorded:
    """`closed` numbers the tensors that the functions of one flow close over, and grows here."""
    tape = _PureTape()
    lifting = _Lifting(tape)
    with session.lock:
        with session.recording_aside(tape, _needs_host), _own_saved_tensors():
            _liftings.append(lifting)
            try:
                forward, backward, structure = _record(function, arguments, tape, lifting)
            finally:
                _liftings.pop()
        named = list(lifting.replacements)
        if _liftings:  # PyTorch left that function's mode on the way here
            named = list(map(_liftings[-1].replace, named))
        places = [closed.setdefault(x, len(arguments) + len(closed)) for x in named]
    sources = (*range(len(arguments)), *places)
    return Recorded(Body(*forward, sources), Body(*backward, sources), structure)


def _record(
    function: Kernel, arguments: Sequence[Argument], tape: _PureTape, lifting: _Lifting
) -> tuple[_Work, _Work, pytree.TreeSpec]:
    inputs = list(map(tape.stand_in, arguments))
    results, structure = pytree.tree_flatten(lifting.call(function, *inputs))
    if not (results and all(map(is_plain, results))):
        raise NeedsHost
    inputs += lifting.replacements.values()
    forward = tape.work_behind(results)
    _refuse_other_leaves(results, set(inputs))
    given = [tape.stand_in(Argument(layout_of(result).packed, False)) for result in results]
    try:
        with torch.autocast(DEVICE_TYPE, enabled=False):
            return forward, tape.work_behind(_gradients_of(results, inputs, given)), structure
    except RuntimeError:  # a missing derivative is an error only if the user asks for it
        raise NeedsHost from None


def _gradients_of(
    results: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    given: Sequence[torch.Tensor],
    create_graph: bool = False,
) -> list[torch.Tensor]:
    """One for every input: zeros, where it has none."""
    pairs = [pair for pair in zip(results, given, strict=True) if pair[0].requires_grad]
    wanted = [x for x in inputs if x.requires_grad]
    found = {}
    if pairs and wanted:
        roots, seeds = zip(*pairs, strict=True)
        gradients = torch.autograd.grad(
            roots, wanted, seeds, create_graph=create_graph, materialize_grads=True
        )
        found = dict(zip(wanted, gradients, strict=True))
    if not all(map(is_plain, found.values())):
        raise NeedsHost
    return [found[x] if x in found else torch.zeros_like(x) for x in inputs]


def gradients_with_history(
    formula: Callable[..., Sequence[torch.Tensor]],
    operands: Sequence[torch.Tensor | None],
    given: Sequence[torch.Tensor],
) -> list[torch.Tensor | None]:
    """For a second derivative. Each operand gets an alias, since one may lie behind another."""
    aliases = [x if x is None else x.view_as(x) for x in operands]
    present = [x for x in aliases if x is not None]
    found = iter(_gradients_of(formula(*aliases), present, given, create_graph=True))
    return [x if x is None else next(found) for x in aliases]


def _own_saved_tensors() -> torch.autograd.graph.saved_tensors_hooks:
    """Else an enclosing checkpoint would take what the recording saves for its own."""
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x)


def _refuse_other_leaves(results: Sequence[torch.Tensor], inputs: set[torch.Tensor]) -> None:
    """`Function.apply` takes its arguments past a mode, and their gradients would be lost."""
    ahead: list[Any] = [result.grad_fn for result in results]
    seen = {None}
    while ahead:
        if (node := ahead.pop()) not in seen:
            seen.add(node)
            if hasattr(node, "variable") and node.variable not in inputs:
                raise NeedsHost
            ahead += [earlier for earlier, _ in node.next_functions]
