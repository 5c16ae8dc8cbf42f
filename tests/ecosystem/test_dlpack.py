import jax.numpy as jnp
import numpy as np
import pytest
import torch

from tests.helpers import assert_same

CONSUMERS = {
    "jax": jnp.from_dlpack,
    "numpy": lambda tensor: np.from_dlpack(tensor, device="cpu"),
    "torch": lambda tensor: torch.from_dlpack(tensor, device="cpu"),
    "capsule": lambda tensor: torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor)),
}


@pytest.mark.parametrize("consumer", CONSUMERS)
def test_export_of_a_pending_view_outlives_later_writes(mode, consumer):
    base = torch.arange(12.0).to("weft").view(3, 4) + 1
    exported = CONSUMERS[consumer](base[1:, ::2].t())
    assert base.zero_().sum().item() == 0
    assert exported.tolist() == [[5, 9], [7, 11]]


@pytest.mark.parametrize("producer", [jnp.arange, np.arange, torch.arange])
def test_import(mode, producer):
    imported = torch.from_dlpack(producer(4), device="weft")
    assert imported.device.type == "weft" and (imported * 2).tolist() == [0, 2, 4, 6]


def test_wide_and_narrow_dtypes():
    assert np.from_dlpack(torch.tensor([2**40], device="weft")).tolist() == [2**40]
    half = torch.tensor([1.5], dtype=torch.bfloat16)
    assert_same(torch.from_dlpack(jnp.from_dlpack(half.to("weft")), device="weft"), half)


def test_pytorch_gets_an_alias_on_the_device():
    tensor = torch.zeros(2, device="weft")
    alias, duplicate = torch.from_dlpack(tensor), torch.from_dlpack(tensor, copy=True)
    tensor += 1
    assert alias.device == duplicate.device == tensor.device
    assert (alias.tolist(), duplicate.tolist()) == ([1, 1], [0, 0])


def test_refusals():
    with pytest.raises(BufferError, match="require gradient"):
        torch.from_dlpack(torch.ones(2, device="weft", requires_grad=True))
    with pytest.raises(BufferError, match="exported as a copy"):
        np.from_dlpack(torch.ones(2, device="weft"), copy=False)


def test_a_capsule_comes_back_to_its_device():
    x = torch.arange(6, device="weft").view(2, 3)[:, 1:]
    for capsule in (torch.to_dlpack(x), x.__dlpack__()):
        back = torch.from_dlpack(capsule)
        assert (back.device, back.tolist()) == (x.device, [[1, 2], [4, 5]])
    assert torch.from_dlpack(torch.to_dlpack(torch.ones(2))).is_cpu
