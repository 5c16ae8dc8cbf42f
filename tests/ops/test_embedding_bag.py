import itertools

import pytest
import torch
import torch.nn.functional as F

import torch_weft
from tests.helpers import assert_matches_cpu
from torch_weft.dispatch import inference


def bags_and_gradients(device, reduction, dtype=torch.float32, **options):
    table = (torch.arange(18).view(6, 3) * 5 % 4 - 2).to(device, dtype).requires_grad_()  # ties
    indices = torch.tensor([4, 1, 1, 5, 2, 1, 4, 0], device=device)
    offsets = torch.tensor([0, 3, 3, 5, 8], device=device)
    inputs = [table]
    if reduction == "weighted":
        inputs.append(torch.arange(8, dtype=dtype, device=device).requires_grad_())
        reduction, options = "sum", options | {"per_sample_weights": inputs[1]}
    bags = F.embedding_bag(indices, table, offsets, mode=reduction, **options)
    return bags, torch.autograd.grad((bags * bags + bags).sum(), inputs)


@pytest.mark.parametrize("reduction", ["sum", "mean", "max", "weighted"])
def test_empty_bags_padding_and_ties(compiled, reduction):
    def program(device):
        return [
            bags_and_gradients(device, reduction),
            bags_and_gradients(device, reduction, padding_idx=1, include_last_offset=True),
            bags_and_gradients(device, reduction, scale_grad_by_freq=reduction != "max"),
        ]

    assert_matches_cpu(program)


def test_a_large_call_has_the_layouts_of_a_small_one(compiled, monkeypatch):
    """PyTorch's kernel may run a call that was recorded, so all four results must be the CPU's."""
    monkeypatch.setattr(inference, "MAX_PROBE_ELEMENTS", 0)
    ops = (torch.ops.aten._embedding_bag, torch.ops.aten._embedding_bag_forward_only)
    tables = (torch.ones(4, 3), torch.ones(3, 4).t(), torch.ones(4, 3, dtype=torch.float64))
    for op, table, mode, has_last, padding in itertools.product(
        ops, tables, range(3), (False, True), (-1, 1)
    ):
        tensors = (table, torch.tensor([1, 2, 3, 0, 1]), torch.tensor([0, 2, 5], dtype=torch.int32))
        options = (False, mode, False, None, has_last, padding)
        actual, expected = op(*torch_weft.to_device(tensors), *options), op(*tensors, *options)
        assert [(t.shape, t.dtype) for t in actual] == [(t.shape, t.dtype) for t in expected]


def test_a_nan_is_a_maximum_only_at_the_start_of_its_bag(compiled):
    def program(device):
        table = torch.tensor([[torch.nan], [1], [-torch.inf]], device=device)
        return F.embedding_bag(
            torch.tensor([[0, 1], [1, 0], [2, 2]], device=device), table, mode="max"
        )

    assert_matches_cpu(program)
