"""Kinds of tensor that the device lacks raise, with gradients or without. None may abort."""

import pytest
import torch
from torch import nested

from tests.helpers import assert_matches_cpu


def from_mask(x):
    mask = torch.tensor([[True, True, False, False]], device=x.device)
    return torch._nested_tensor_from_mask(x[None], mask)


STRIDED = "strided nested tensors only"
UNSUPPORTED = {
    "nested": (lambda x: nested.as_nested_tensor([x, x[:2]]).to_padded_tensor(0), STRIDED),
    "nested parts": (lambda x: nested.as_nested_tensor([x, x[:2]]).unbind(), STRIDED),
    "nested leaf": (lambda x: nested.nested_tensor([x, x[:2]], requires_grad=True) * 2, STRIDED),
    "nested upload": (lambda x: nested.as_nested_tensor([x.cpu()]).to(x.device), STRIDED),
    "narrowed": (lambda x: nested.narrow(x[None], 1, 0, 2), STRIDED),
    "an encoder's": (lambda x: from_mask(x) * 2, STRIDED),
    "mkldnn": (torch.Tensor.to_mkldnn, "mkldnn"),
    "quantized": (lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8), "Quantized"),
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_unsupported_kind_raises(name, requires_grad):
    convert, message = UNSUPPORTED[name]
    x = torch.ones(4, 4, device="weft", requires_grad=requires_grad)
    with pytest.raises(NotImplementedError, match=message):
        convert(x)
    assert x.sum().item() == 16


def test_a_backward_pass_through_a_strided_nested_tensor_raises():
    x = torch.ones(4, 4, device="weft", requires_grad=True)
    loss = from_mask(x).to_padded_tensor(0).sum()
    assert loss.item() == 8
    with pytest.raises(NotImplementedError, match=STRIDED):
        loss.backward()


def test_jagged_tensors_have_gradients():
    def program(device):
        x = torch.arange(12.0, device=device).view(3, 4).requires_grad_()
        jagged = nested.as_nested_tensor([x, x[:2]], layout=torch.jagged)
        values = jagged.sin().values()
        return values, torch.autograd.grad(values.sum(), x)

    assert_matches_cpu(program)
