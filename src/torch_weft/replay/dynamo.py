"""The `torch.compile` backend. Dynamo and AOTAutograd make pure graphs, and `compile` runs them."""

import functools
import gc
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch

from torch_weft.dispatch.tensors import DEVICE_TYPE
from torch_weft.internals.capture_names import (
    compile_wrappers,
    hide_from_dynamo,
    register_dynamo_backend,
    through_aot_autograd,
)
from torch_weft.replay.compiled import CompiledFunction


def weft_backend(graph: torch.fx.GraphModule, example_inputs: Sequence[Any], **_: Any) -> Any:
    return through_aot_autograd(_compile_aten_graph)(graph, example_inputs)


def _compile_aten_graph(graph: torch.fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
    # Work on other devices, and operators from outside ATen, may do what a replay would leave out.
    is_pure = _devices(graph) == {DEVICE_TYPE} and all(
        getattr(node.target, "namespace", "aten") in ("aten", "prims") for node in graph.graph.nodes
    )
    return CompiledFunction(graph, is_pure=True) if is_pure else graph


def _devices(graph: torch.fx.GraphModule) -> set[str]:
    values = (node.meta.get("val", node.meta.get("example_value")) for node in graph.graph.nodes)
    return {value.device.type for value in values if isinstance(value, torch.Tensor)}


@functools.cache
def _introduce_to_dynamo() -> None:
    """Importing Dynamo takes seconds, so this waits for the first `torch.compile`."""
    register_dynamo_backend(weft_backend, DEVICE_TYPE)
    for function in gc.get_objects():
        if type(function) is FunctionType and str(function.__module__).startswith("torch_weft."):
            hide_from_dynamo(function.__code__)


def install() -> None:
    inductor, other = compile_wrappers()
    for wrapper in (inductor, other):
        wrapper.__init__ = _introducing(wrapper.__init__)
    run_inductor = inductor.__call__

    def choose_backend(self: Any, graph: Any, inputs: Sequence[Any], **options: Any) -> Any:
        # Inductor cannot generate code for this device, so a plain `torch.compile` comes here.
        if DEVICE_TYPE in _devices(graph):
            return weft_backend(graph, inputs)
        return run_inductor(self, graph, inputs, **options)

    inductor.__call__ = choose_backend


def _introducing(initialize: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialize)
    def introduce_first(*args: Any, **kwargs: Any) -> None:
        _introduce_to_dynamo()
        initialize(*args, **kwargs)

    return introduce_first
