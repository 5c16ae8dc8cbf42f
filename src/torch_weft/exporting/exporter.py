"""`export`: records a model once, and turns the tape into StableHLO with its weights."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from torch_weft.capture.export_format import ExportedModel, ExportError, Program
from torch_weft.compiler import pipeline
from torch_weft.compiler.correctness.gradual_underflow import operators_keeping_denormals
from torch_weft.compiler.emit import emit, status_of
from torch_weft.compiler.rules.context import Check
from torch_weft.compiler.rules.dtypes import numpy_dtype
from torch_weft.diagnostics.inspection import Inspector
from torch_weft.dispatch.tensors import DEVICE, cell_of, is_weft, resolved
from torch_weft.exporting.symbolic import Body, trace_any_batch
from torch_weft.graph.layout import layout_of
from torch_weft.graph.nodes import Graph
from torch_weft.graph.tape import Input
from torch_weft.internals.interop_names import announcing_export
from torch_weft.internals.lazy_jax import Array, ArrayType, jax, jax_names
from torch_weft.internals.torch_names import plain_kernels, pytree
from torch_weft.runtime.backend import backend
from torch_weft.runtime.buffers import Buffer
from torch_weft.runtime.options import options
from torch_weft.scheduling.session import session
from torch_weft.types import Args, Kwargs

Tensors = Sequence[torch.Tensor]
_MAX_BATCH = (1 << 31) - 1  # XLA holds a size that varies in 32 bits


def export(
    model: Callable[..., object], /, *args: object, dynamic_batch: bool = False, **kwargs: object
) -> ExportedModel:
    """`model(*args, **kwargs)` as StableHLO with its weights, which runs without PyTorch.

    The tensors among the arguments are the inputs, and all else is a constant. With
    `dynamic_batch`, the first dimension of every input that has one may be of any size from 1 up.
    """
    if not callable(model):
        raise TypeError(f"export needs a module or a function first, not {type(model).__name__}")
    exporter = _Exporter(model, args, kwargs)
    examples = [leaf for leaf in exporter.leaves if isinstance(leaf, torch.Tensor)]
    with session.lock, torch.no_grad(), announcing_export():
        if session.is_capturing:
            raise ExportError("export cannot be called while another recording is being made")
        if not dynamic_batch:
            return ExportedModel([exporter.record(examples)], exporter.weights)
        batches = {len(example) for example in examples if example.ndim}
        if len(batches) != 1 or 0 in batches:
            raise ExportError(
                "dynamic_batch=True needs inputs that share a first dimension that is not empty, "
                f"but their shapes are {[tuple(example.shape) for example in examples]}"
            )
        # PyTorch reasons about sizes from 2 up, since 1 broadcasts and squeezes differently.
        single = exporter.record([_with_batch(example, 1) for example in examples])
        general = exporter.trace([_with_batch(example, 2) for example in examples])
        return ExportedModel([general, single], exporter.weights)


class _Exporter:
    """Makes the programs of one model, which share its weights."""

    def __init__(self, model: Callable[..., object], args: Args, kwargs: Kwargs) -> None:
        self.leaves, self._structure = pytree.tree_flatten((args, kwargs))
        self.weights: dict[str, np.ndarray] = {}
        self._model = model
        self._module = model if isinstance(model, torch.nn.Module) else torch.nn.Module()
        self._names: dict[Buffer, str] = {}
        self._nest: object = None  # of the last call's results
        # The file may be run by any version of jax, so it gets the workarounds for all of them.
        target = backend().platform.target("", options.disabled_passes, jax_version=None)
        self._target = dataclasses.replace(target, is_exported=True)
        self._keeping_denormals: set[object] = set()  # the operators that did in a recorded program
        self._inspector = Inspector()

    def _call(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        rest = iter(inputs)
        leaves = [next(rest) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        outputs: list[torch.Tensor] = []
        self._nest = _describe(self._model(*args, **kwargs), outputs)
        return outputs

    def record(self, examples: Tensors) -> Program:
        """A program for exactly these shapes. The model runs as in any other call, but lazily."""
        inputs = [_own_copy(example) for example in examples]
        try:
            with session.lock:
                session.synchronize()
                self._name_the_state()
                tape = session.begin_capture(_refuse_cut, will_run=False)
            slots = [tape.contents(cell_of(tensor)) for tensor in inputs]
            outputs = [_own_copy(output) for output in self._call(*inputs)]
            ends = tuple(tape.contents(cell_of(output)) for output in outputs)
            graph, scalars, *_ = tape.segment([])
        finally:
            session.end_capture(_refuse_cut)
        state = [entry for entry in tape.inputs if entry.slot not in slots]
        writes = tape.undo_writes(state)
        graph = graph._replace(outputs=(*ends, *writes))
        _refuse_draws(graph)
        used = {operand for slot in graph.needed() for operand in graph.operands[slot]}
        state = [entry for entry in state if entry.slot in used]
        slots = [entry.slot for entry in state] + slots

        function = pipeline.optimized(graph, scalars, self._target, self._inspector)
        self._keeping_denormals |= operators_keeping_denormals(function)
        by_slot = dict(zip(graph.input_slots(), function.inputs, strict=True))
        function = dataclasses.replace(function, inputs=tuple(by_slot[slot] for slot in slots))

        def body(*arrays: Array) -> tuple[list[Array], list[Check]]:
            results, checks = emit(function, arrays, {}, self._target)
            # Batch norm in eval mode writes back the very array that it read.
            old = dict(zip(slots, arrays, strict=True))
            written = zip(writes.values(), results[len(ends) :], strict=True)
            self._refuse_changes(
                [entry for entry, new in written if new is not old.get(entry.slot)]
            )
            return results[: len(ends)], [check for _, check in checks]

        names = [self._add_weight(entry.buffer) for entry in state]
        return self._program(body, names, [_type_of(example) for example in examples])

    def trace(self, examples: Tensors) -> Program:
        """A program for every batch size from 2 up."""
        (batch,) = jax.export.symbolic_shape(
            "batch", constraints=["batch >= 2", f"batch <= {_MAX_BATCH}"]
        )
        inputs = [_own_copy(example) for example in examples]
        state, body = trace_any_batch(
            self._call, self._module, inputs, batch, self._target, self._keeping_denormals
        )
        state = [tensor if _is_whole(tensor) else _own_copy(tensor) for tensor in state]
        session.synchronize()
        names = [self._add_weight(cell_of(t).buffer or Buffer(layout_of(t))) for t in state]
        return self._program(body, names, [_type_of(example, batch) for example in examples])

    def _program(self, body: Body, names: list[str], input_types: list[ArrayType]) -> Program:
        descriptions: list[tuple[str, str]] = []

        def by_rules(*arrays: Array) -> tuple[Array, ...]:
            outputs, checks = body(*arrays)
            descriptions[:] = [(check.kind.__name__, check.message) for check in checks]
            return (*outputs, status_of(checks))

        def exported_model(*arrays: Array) -> tuple[Array, ...]:
            return pipeline.with_primitive_passes(by_rules, arrays, self._target, self._inspector)

        weights = [self.weights[name] for name in names]
        types = [ArrayType(weight.shape, weight.dtype) for weight in weights]
        platforms = [self._target.platform]
        # The file is handed to others, so it must not hold the paths of the code that made it.
        with pipeline.jax_settings(), jax_names.full_tracebacks(True), jax_names.traceback_limit(0):
            try:
                exported = jax.export.export(jax.jit(exported_model), platforms=platforms)(
                    *types, *input_types
                )
            except (NotImplementedError, ValueError) as error:  # a host callback, say
                raise ExportError(f"JAX cannot export the model: {error}") from error
        self._inspector.dump(None)
        return Program(exported, names, self._nest, descriptions)

    def _name_the_state(self) -> None:
        for name, tensor in (*self._module.named_parameters(), *self._module.named_buffers()):
            if _is_whole(tensor) and (buffer := cell_of(tensor).buffer):
                self._names.setdefault(buffer, name)

    def _add_weight(self, buffer: Buffer) -> str:
        name = self._names.setdefault(buffer, f"<constant {len(self.weights)}>")
        if buffer.fault:
            buffer.fault.throw()
        if name not in self.weights:
            with plain_kernels(), jax.enable_x64(True):
                physical = np.asarray(buffer.as_array())
            self.weights[name] = physical.transpose(buffer.layout.inverse_order).copy()
        return name

    def _refuse_changes(self, changed: list[Input]) -> None:
        """A program keeps no state, so its second call would be wrong."""
        names = [self._names.get(entry.buffer, "a tensor") for entry in changed]
        if names:
            raise ExportError(
                f"the model cannot be exported, because it changes {', '.join(names)}. "
                "Call model.eval() first, or pass the state in and return its new value."
            )


def _refuse_cut(reason: str) -> NoReturn:
    raise ExportError(f"the model cannot be one program, so it cannot be exported: {reason}")


def _refuse_draws(graph: Graph) -> None:
    if any(graph.calls[slot].is_random for slot in graph.needed()):
        raise ExportError(
            "the model cannot be exported, because it draws random numbers. "
            "Call model.eval() first, or pass the noise as an input."
        )


def _describe(result: object, tensors: list[torch.Tensor]) -> object:
    """A nest of results in the manifest's terms. Its tensors are added to `tensors`."""
    if isinstance(result, torch.Tensor):
        tensors.append(result)
        return "array"
    if result is None or isinstance(result, int | float | str):
        return {"value": result}
    if isinstance(result, tuple | list):
        kind = "tuple" if isinstance(result, tuple) else "list"
        return {kind: [_describe(item, tensors) for item in result]}
    if isinstance(result, Mapping) and all(isinstance(key, str | int) for key in result):
        return {"dict": [[key, _describe(item, tensors)] for key, item in result.items()]}
    raise ExportError(
        f"the model returns a {type(result).__name__}, but an exported one can return only "
        "tensors, numbers and strings, in tuples, lists and dicts"
    )


def _with_batch(example: torch.Tensor, size: int) -> torch.Tensor:
    return example[:1].expand(size, *example.shape[1:]) if example.ndim else example


def _type_of(tensor: torch.Tensor, batch: Any = None) -> ArrayType:
    shape = (batch, *tensor.shape[1:]) if batch is not None and tensor.ndim else tuple(tensor.shape)
    return ArrayType(shape, numpy_dtype(tensor.dtype))


def _is_whole(tensor: torch.Tensor) -> bool:
    """Whether the tensor's value is that of its cell."""
    is_dense = tensor.layout == torch.strided
    is_plain = is_weft(tensor) and is_dense and not (tensor.is_conj() or tensor.is_neg())
    return is_plain and layout_of(tensor) is cell_of(tensor).layout


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    return resolved(tensor.detach().to(DEVICE)).clone(memory_format=torch.contiguous_format)
