"""ATen's conventions: the devices and overlaps they accept, and what they return."""

from collections.abc import Sequence

import torch

from torch_weft.dispatch.signatures import Signatures
from torch_weft.dispatch.tensors import DEVICE, cell_of, is_weft, locate
from torch_weft.graph.nodes import Call
from torch_weft.internals.torch_names import OpOverload
from torch_weft.types import Args, Kwargs


def on_device(signatures: Signatures, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments, with the CPU tensors that CUDA would accept moved to the device."""

    def move(tensor: torch.Tensor, name: str, is_written: bool) -> torch.Tensor:
        if is_weft(tensor):
            cell_of(tensor)  # raises for a storage that is not the device's own
            return tensor
        if (
            is_written
            or not tensor.is_cpu
            or (tensor.ndim and name not in signatures.host_arguments)
        ):
            raise wrong_device(signatures.op, name, tensor)
        if tensor.ndim or tensor.is_complex():
            return tensor.to(DEVICE)
        # As a scalar it shares one transfer with the others, or becomes a constant.
        return torch.empty((), dtype=tensor.dtype, device=DEVICE).fill_(tensor.item())

    return signatures.map_tensors(args, kwargs, move)


def wrong_device(op: OpOverload, name: str, tensor: torch.Tensor) -> RuntimeError:
    return RuntimeError(
        f"Expected all tensors to be on the same device, but found at least two devices, {DEVICE} "
        f"and {tensor.device}! (when checking argument {name} of {op})"
    )


def refuse_partial_overlap(call: Call, tensors: Sequence[torch.Tensor]) -> None:
    for index in call.written:
        cell = cell_of(tensors[index])
        for other in tensors:
            if other is not tensors[index] and cell_of(other) is cell:
                _refuse_if_shifted(tensors[index], other)


def _refuse_if_shifted(destination: torch.Tensor, source: torch.Tensor) -> None:
    """PyTorch's test, which only looks at dense tensors."""
    (_, a, a_offset), (_, b, b_offset) = locate(destination), locate(source)
    a_start, b_start = a_offset * a.dtype.itemsize, b_offset * b.dtype.itemsize
    if not (a.is_dense and b.is_dense and a.numel and b.numel):
        return
    if (a_start, a.nbytes, a.strides) == (b_start, b.nbytes, b.strides):
        return
    if a_start < b_start + b.nbytes and b_start < a_start + a.nbytes:
        raise RuntimeError(
            "unsupported operation: some elements of the input tensor and the written-to tensor "
            "refer to a single memory location. Please clone() the tensor before performing the "
            "operation."
        )


def package(form: str, results: Sequence[torch.Tensor | None], args: Args) -> object:
    """A flat list of new tensors, in the form that the schema returns."""
    if form == "one":
        return results[0]
    if form == "self":
        return args[0]
    return results if form == "list" else tuple(results) or None
