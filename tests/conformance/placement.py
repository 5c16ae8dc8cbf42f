"""Copies a sample to a device, with its strides, offsets and shared memory."""

import torch

_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64),
    **dict.fromkeys((torch.complex32, torch.complex64), torch.complex128),
}


class Placement:
    """Call it on a nest of arguments. With `widen`, it makes all floats double precision."""

    def __init__(self, device, widen=False):
        self.device, self.widen = device, widen
        self._tensors, self._storages = {}, {}

    def __call__(self, value):
        if isinstance(value, torch.Tensor):
            if id(value) not in self._tensors:
                copy = self._copy(value.detach()).requires_grad_(value.requires_grad)
                self._tensors[id(value)] = value, copy
            return self._tensors[id(value)][1]
        if type(value) in (list, tuple):
            return type(value)(map(self, value))
        if type(value) is dict:
            return {key: self(item) for key, item in value.items()}
        if isinstance(value, torch.nn.utils.rnn.PackedSequence):
            return value.to(self.device, self(value.data.dtype))
        if isinstance(value, torch.dtype):
            return _WIDER.get(value, value) if self.widen else value
        if isinstance(value, str | torch.device) and str(value) == "cpu":
            return type(value)(self.device)
        return value

    def _copy(self, tensor):
        dtype = self(tensor.dtype)
        if tensor.layout != torch.strided or tensor.is_meta:
            return tensor.to("meta" if tensor.is_meta else self.device, dtype, copy=True)
        storage = tensor.untyped_storage()
        key = id(storage), dtype
        if key not in self._storages:
            whole = torch.empty(0, dtype=tensor.dtype).set_(storage)
            if tensor.is_contiguous() and tensor.numel() == whole.numel():
                whole = whole.view(tensor.shape)  # as a user's tensor would be: not a view
            self._storages[key] = storage, whole.to(self.device, dtype, copy=True)
        whole = self._storages[key][1]
        copy = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        copy = copy.conj() if tensor.is_conj() else copy
        return (torch._neg_view(copy) if tensor.is_neg() else copy).detach()
