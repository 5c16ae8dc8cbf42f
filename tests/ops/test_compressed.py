"""CSR and CSC tensors."""

import copy
import io

import pytest
import torch

import torch_weft
from tests.helpers import assert_matches_cpu, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
LAYOUTS = pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc], ids=str)
MATRIX = torch.tensor([[0.0, 2, 0, 1], [0, 0, 0, 0], [3, 4, 0, 0]])


@LAYOUTS
def test_conversions(layout, mode):
    def program(device):
        x = MATRIX.to_sparse(layout=layout).to(device)
        torch.save(x, file := io.BytesIO())
        file.seek(0)
        return [
            *(x, x.t(), x.clone(), x.double(), copy.copy(x), torch.load(file)),
            *(x.to_dense(), x.to_sparse_coo().coalesce(), x.to_sparse_csr(), x.to_sparse_csc()),
            MATRIX.to(device).to_sparse(layout=layout),
            MATRIX.to(device).to_sparse().to_sparse(layout=layout),
            (0 * MATRIX).to(device).to_sparse(layout=layout).to_dense(),
        ]

    assert_matches_cpu(program)


@LAYOUTS
def test_arithmetic_and_products(layout, mode):
    def program(device):
        x, dense = MATRIX.to_sparse(layout=layout).to(device), MATRIX.to(device) + 1
        return [
            *(x * 2, x.neg().relu(), x.sum(), dense + x, x + x, dense.sparse_mask(x)),
            *(x @ dense.T, dense.T @ x, torch.addmm(dense[:, :3], x, dense.T, alpha=2)),
            x.to_sparse_csr() @ dense[0],
        ]

    assert_matches_cpu(program)


def test_gradients_of_a_graph_convolution(mode):
    def program(device):
        ends, columns = (torch.tensor(x, device=device) for x in ([0, 2, 2, 4], [1, 3, 0, 1]))
        weights = torch.tensor([2.0, 1, 3, 4], device=device, requires_grad=True)
        features = torch.arange(8.0).view(4, 2).to(device).requires_grad_()
        adjacency = torch.sparse_csr_tensor(ends, columns, weights, (3, 4), check_invariants=False)
        result = torch.sparse.mm(adjacency, features)
        return result, torch.autograd.grad(result.square().sum(), (weights, features))

    assert_matches_cpu(program)


def test_index_conversions(mode):
    def program(device):
        rows = torch.tensor([0, 0, 2, 2, 2], device=device)
        ends = torch._convert_indices_from_coo_to_csr(rows, 4, out_int32=True)
        return ends, torch._convert_indices_from_csr_to_coo(ends, rows.int(), transpose=True)

    assert_matches_cpu(program)


def test_blocks_and_batches_are_counted_fallbacks():
    def program(device):
        blocks = torch.eye(4).to_sparse_bsr(2).to(device)
        return blocks.to_dense(), MATRIX.repeat(2, 1, 1).to(device).to_sparse_csr().to_dense()

    assert_matches_cpu(program)
    assert "aten._to_dense.default" in torch_weft.metrics().fallbacks


def test_a_compiled_function_takes_them_and_they_reach_the_host():
    adjacency = MATRIX.to_sparse_csr().to("weft")
    given, captured = torch_weft.compile(torch.mm), torch_weft.compile(lambda x: adjacency @ x)
    for _ in range(6):
        adjacency.values().add_(1)
        x = torch.randn(4, 2)
        expected = torch_weft.to_host(adjacency) @ x
        assert_same([given(adjacency, x.to("weft")), captured(x.to("weft"))], [expected] * 2)


def test_an_unknown_reduction_is_refused():
    with pytest.raises(RuntimeError, match="got prod"):
        torch.sparse.mm(MATRIX.to_sparse_csr().to("weft"), torch.ones(4, 1).to("weft"), "prod")


@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
def test_a_product_that_reduces_and_its_gradients(reduce, mode):
    other = torch.tensor([[4.0, -1, 0], [3, -2, 0], [0, 0, 9], [6, 5, 0]])  # with ties

    def program(device):
        x = MATRIX.to_sparse_csr().to(device).requires_grad_()
        y = other.to(device, copy=True).requires_grad_()
        result = torch.sparse.mm(x, y, reduce)
        return result, torch.autograd.grad(result, (x, y), torch.arange(9.0).view(3, 3).to(device))

    assert_matches_cpu(program)
