"""Sparse COO tensors."""

import copy
import io

import pytest
import torch

import torch_weft
from tests.helpers import assert_matches_cpu, assert_same


@pytest.fixture(params=["auto", "compiled"])
def speed(request):
    with torch_weft.configure(mode=request.param, strict=True):
        yield


def matrix(device, dtype=torch.float32):
    """Unsorted, with one position stored twice."""
    indices, values = torch.tensor([[2, 0, 2, 1], [1, 3, 1, 0]]), torch.tensor([1, -2, 3, 4])
    return torch.sparse_coo_tensor(indices, values.to(dtype), (3, 4), check_invariants=True).to(
        device
    )


def dense(device, *shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).view(shape).to(device) - 3


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, torch.complex64])
def test_moving_coalescing_and_densifying(compiled, dtype):
    def program(device):
        x = matrix(device, dtype)
        assert (x.device.type, x.layout, x.is_coalesced()) == (device, torch.sparse_coo, False)
        merged = x.coalesce()
        return x, merged.indices(), merged.values(), x.to_dense()

    assert_matches_cpu(program)


def test_construction(speed):
    def program(device):
        indices, values = torch.tensor([[0, 2]], device=device), dense(device, 2, 3)
        return [
            torch.sparse_coo_tensor(indices, values, check_invariants=True),
            torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,), device=device),
            torch.zeros(2, 3, layout=torch.sparse_coo, device=device).coalesce().to_dense(),
            dense(device, 3, 4).to_sparse(),
            dense(device, 3, 1, 2).to_sparse(2),
            torch.tensor(2.0, device=device).to_sparse().to_dense(),
            matrix(device).double(),
            matrix("cpu").to(device, torch.float64),
            torch.zeros_like(matrix(device)),
        ]

    assert_matches_cpu(program)


def test_arithmetic(speed):
    def program(device):
        x, full = matrix(device), dense(device, 3, 4)
        total = x.coalesce().add(full.to_sparse(), alpha=2)
        results = [
            x - 2 * x.double(),
            full + x,
            full.clone().sub_(x, alpha=0.5),
            x.clone().add_(x).mul_(3).div_(2),
            torch.add(x, x, out=torch.zeros_like(x)),
            x * full,
            -x.abs().t(),
            x**2,
            torch.cat([x, x]),
            full.sparse_mask(x.coalesce()),
            torch.sparse.sum(x, 0),
            x.sum(),
            x.norm(),
        ]
        return total.indices(), total.values(), [result.to_dense() for result in results]

    assert_matches_cpu(program)


def test_products_and_their_gradients(speed):
    def program(device):
        x, weight = matrix(device).requires_grad_(), dense(device, 4, 2).requires_grad_()
        product = torch.sparse.mm(x, weight)
        (product * product).sum().backward()
        x_grad, x = x.grad.to_dense(), x.detach()
        return [
            (product, x_grad, weight.grad),
            torch.addmm(dense(device, 2), x, weight, beta=2, alpha=3),
            dense(device, 2, 3) @ x,
            x @ dense(device, 4),
        ]

    assert_matches_cpu(program)


@pytest.mark.parametrize(
    "optimizer_for",
    [
        lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
        lambda parameters: torch.optim.SparseAdam(parameters, lr=0.1),
        lambda parameters: torch.optim.Adagrad(parameters, lr=0.1),
    ],
    ids=["SGD", "SparseAdam", "Adagrad"],
)
def test_training_sparse_embeddings(optimizer_for, speed):
    def program(device):
        torch.manual_seed(0)
        words = torch.nn.Embedding(6, 3, padding_idx=0, sparse=True).to(device)
        bags = torch.nn.EmbeddingBag(6, 3, mode="sum", sparse=True).to(device)
        optimizer = optimizer_for([words.weight, bags.weight])
        tokens = torch.tensor([[1, 4, 1], [0, 5, 4]], device=device)
        for _ in range(2):
            optimizer.zero_grad()
            (words(tokens).sum(1) * bags(tokens) + words(tokens[0]).sum(0)).sum().backward()
            assert words.weight.grad.is_sparse
            optimizer.step()
        return words.weight, bags.weight

    assert_matches_cpu(program)


@pytest.mark.parametrize(("values", "expected"), [([], 0), ([2.5], 2.5), ([1.0, 2.0, 4.0], 7)])
def test_item_sums_what_is_stored(compiled, values, expected):
    indices = torch.zeros(1, len(values), dtype=torch.int64)
    assert torch.sparse_coo_tensor(indices, values, (1,)).to("weft").item() == expected


def test_printing_copying_and_saving():
    x = matrix("weft")
    assert "device='weft:0', size=(3, 4), nnz=4" in " ".join(str(x).split())
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    assert_same([copy.deepcopy(x), torch.load(file)], [matrix("cpu")] * 2)


def test_other_operators_fall_back_and_are_counted():
    assert_matches_cpu(lambda device: torch.sparse.softmax(matrix(device), 1))
    assert torch_weft.metrics().fallbacks == {"aten._sparse_softmax.default": 1}


def test_errors(compiled):
    x = matrix("weft")
    with pytest.raises(RuntimeError, match="12 elements"):
        x.item()
    with pytest.raises(RuntimeError, match=r"add\(dense, sparse\)"):
        x + dense("weft", 3, 4)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.sparse.mm(x, dense("weft", 3, 4))
    with pytest.raises(RuntimeError, match="same device"):
        dense("cpu", 3, 4) + x
    with pytest.raises(RuntimeError, match="inconsistent with indices"):
        torch.sparse_coo_tensor([[5]], [1.0], (3,), device="weft", check_invariants=True)
    outside = torch.sparse_coo_tensor([[5]], [1.0], (3,), device="weft", check_invariants=False)
    with pytest.raises(IndexError, match="index 5"):
        outside.to_dense().cpu()
