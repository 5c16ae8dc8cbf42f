"""Runs padded graphs with the worst that their padding could hold."""

import contextlib
import dataclasses
from unittest import mock

import torch

import torch_weft
from torch_weft.compiler import padding
from torch_weft.runtime import interpreter, launches, padded_segments
from torch_weft.runtime.buffers import Buffer
from torch_weft.scheduling import executor, runs
from torch_weft.scheduling.scheduler import scheduler


@dataclasses.dataclass
class Seen:
    graphs: list = dataclasses.field(default_factory=list)  # the padded one of each run
    operators: set = dataclasses.field(default_factory=set)  # that were given padded operands


def _poison(count, dtype):
    if dtype.is_floating_point or dtype.is_complex:
        values = [torch.nan, torch.finfo(dtype).max, -torch.inf, torch.nan, torch.finfo(dtype).min]
    elif dtype is torch.bool:
        values = [True, False, True]
    else:
        values = [torch.iinfo(dtype).max // 2, 0, torch.iinfo(dtype).min]
    return torch.tensor(values, dtype=dtype).repeat(count)[:count]


@contextlib.contextmanager
def poisoned_padding(compiles):
    """Under mode="compiled". ATen runs every graph, but for the padded ones if `compiles`."""
    seen, advance, run_padded = Seen(), scheduler.advance, executor.run_padded
    lengthened, padded_call = padded_segments.lengthened, padding.PaddedCall

    def poisoned(buffer, flat):
        launches.settle()
        if (longer := lengthened(buffer, flat)).fault:
            return longer
        tensor, count = longer.as_tensor().clone(), buffer.layout.numel
        tensor[count:] = _poison(flat.numel - count, flat.dtype)
        return Buffer(flat, tensor=tensor)

    def advance_if_padded(record, *demand):
        if compiles and record.family is None and record.graph in seen.known:
            advance(record, *demand)

    def noting_run(segment, binding, *rest):
        seen.graphs.append(binding.padded.graph)
        return run_padded(segment, binding, *rest)

    def noting_call(builder, call, *rest):
        seen.operators.add(call.op)
        return padded_call(builder, call, *rest)

    def noting_pad(*arguments):
        if isinstance(made := padding.pad(*arguments), padding.PaddedGraph):
            seen.known.add(made.graph)
        return made

    def with_torch(segment, _, **options):
        return interpreter.interpret(segment, True, **options)

    seen.known = set()
    with (
        torch_weft.configure(mode="compiled", strict=True, disk_cache=False),
        mock.patch.object(padded_segments, "lengthened", poisoned),
        mock.patch.object(scheduler, "advance", advance_if_padded),
        mock.patch.object(executor, "run_padded", noting_run),
        mock.patch.object(runs, "interpret", with_torch),
        mock.patch.object(padding, "PaddedCall", noting_call),
        mock.patch("torch_weft.scheduling.families.pad", noting_pad),
    ):
        yield seen
        torch_weft.synchronize()
