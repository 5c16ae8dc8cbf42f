"""Makes an optimizer's step replayable.

Optimizers compute on the host from the learning rate and the step count, which would freeze both
into a recording. For the length of one recorded step, they are 0-dim device tensors filled from
scalars that each replay supplies anew, and the optimizer takes its `capturable` path. Its state
and its checkpoints stay as they are without `compile`.
"""

import collections
import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torch_weft.dispatch.tensors import DEVICE, cell_of
from torch_weft.internals.capture_names import version_of
from torch_weft.patches import registry
from torch_weft.replay.nests import is_device_tensor
from torch_weft.replay.state import Place, contents
from torch_weft.runtime.interrupts import uninterrupted
from torch_weft.runtime.session import session
from torch_weft.types import Scalar

# What a replay does on the host, in order; the result is the scalar of the node at the slot.
Effect = tuple[int | None, Callable[[], Scalar]]


class StepCounts:
    """The step counts of some parameters. They are equal, so they share one scalar."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self._views: list[Any] = []

    def add(self, count: torch.Tensor) -> None:
        self.tensors.append(count)
        self._views.append(count.view(1).numpy().data)  # 20 times cheaper than `count += 1`

    def are_intact(self) -> bool:
        return len({view[0] for view in self._views}) <= 1

    def __call__(self) -> float:
        count = float(self._views[0][0]) if self._views else 0.0
        for view in self._views:
            view[0] = count + 1
        return count


class _ThisThread(threading.local):
    watch: "OptimizerWatch | None" = None


_this_thread = _ThisThread()


class OptimizerWatch:
    def __init__(self, lift_rates: bool) -> None:
        self.effects: list[Effect] = []
        self.handled: set[Hashable] = set()  # the places that a replay need not guard
        self._has_lifted_rate = False  # during a step
        self._lift_rates = lift_rates
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        outer = _this_thread.watch
        try:
            _this_thread.watch = self
            yield
        finally:
            _this_thread.watch = outer
            self.after_step()

    def has_lifted_rate_here(self) -> bool:
        return self._has_lifted_rate and _this_thread.watch is self

    def on_schedule(self, scheduler: Any, *arguments: object) -> None:
        self.effects.append((None, functools.partial(scheduler.step, *arguments)))

    @registry.each_time(
        "torch.optim: a stepping optimizer's `lr`, `step`, `capturable` and `foreach`",
        "Until the step ends, the rate and the count are device tensors, which a replay varies.",
        when="`torch_weft.compile` watches a call",
    )
    def before_step(self, optimizer: Optimizer) -> None:
        # A subclass may compute anything from these values, in Python.
        if (
            not type(optimizer).step.__module__.startswith("torch.optim")
            or not session.is_capturing
        ):
            return
        for group in optimizer.param_groups:
            if not all(map(is_device_tensor, group["params"])):
                continue
            if isinstance(optimizer, torch.optim.SGD):
                # Only its path for differentiable rates takes a tensor without reading it.
                self._lift_rate(group, requires_grad=not group.get("fused"))
            elif "capturable" in group:
                self._lift_rate(group)
                if not group.get("fused") and self._lift_counts(optimizer, group):
                    self._swap(group, "capturable", True)
            else:
                continue
            self._swap(group, "foreach", False)

    def after_step(self) -> None:
        with uninterrupted():
            self._undo.close()
        self._has_lifted_rate = False

    def _swap(self, mapping: dict[str, Any], key: str, value: object) -> None:
        self._undo.callback(mapping.__setitem__, key, mapping.get(key))
        mapping[key] = value

    def _scalar(self, value: float, source: Callable[[], Scalar]) -> torch.Tensor:
        tensor = torch.empty((), dtype=torch.float64, device=DEVICE).fill_(float(value))
        self.effects.append((cell_of(tensor).slot, source))
        return tensor

    def _lift_rate(self, group: dict[str, Any], requires_grad: bool = False) -> None:
        if self._lift_rates and not isinstance(group["lr"], torch.Tensor):
            self.handled.add(Place(operator.getitem, group, "lr").identity)
            self._has_lifted_rate = True
            rate = self._scalar(group["lr"], lambda: float(group["lr"]))
            self._swap(group, "lr", rate.requires_grad_(requires_grad))

    def _lift_counts(self, optimizer: Optimizer, group: dict[str, Any]) -> bool:
        states = [optimizer.state.get(p, {}) for p in group["params"] if p.grad is not None]
        by_count = collections.defaultdict(list)
        for state in states:
            count = state.get("step")
            if not isinstance(count, torch.Tensor) or not count.is_cpu:
                return False
            by_count[count.item()].append(state)
        for value, members in by_count.items():
            counts = StepCounts()
            shared = self._scalar(value, counts)
            for state in members:
                stand_in = shared.clone()
                self._undo.callback(self._count_step, counts, state["step"], stand_in)
                self._swap(state, "step", stand_in)
        return True

    def _count_step(self, counts: StepCounts, count: torch.Tensor, stand_in: torch.Tensor) -> None:
        if version_of(stand_in):
            counts.add(count)
            count += 1
            self.handled.add(Place(contents, count, None).identity)


@registry.change(
    "torch.optim: hooks around every step, for replay",
    "They show `torch_weft.compile` the steps of the thread that it records.",
)
def _hook_optimizers() -> None:
    """For good: PyTorch's tables of hooks may not change while another thread is in a step."""

    def before_step(optimizer: Optimizer, *_: object) -> None:
        if _this_thread.watch is not None:
            _this_thread.watch.before_step(optimizer)

    def after_step(*_: object) -> None:
        if _this_thread.watch is not None:
            _this_thread.watch.after_step()

    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)


def install() -> None:
    registry.apply(__name__)
