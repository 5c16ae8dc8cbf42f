"""When the device's answer counts as the CPU's. docs/reference/operators.md states these rules."""

import functools

import torch
from torch.testing._comparison import default_tolerances
from torch.utils import _pytree as pytree

from tests.conformance.database import declared_tolerance

ERROR_FACTOR = 4


def compare(info, actual, expected, reference, values=True):
    """Raises AssertionError. `reference()` gives the CPU's answer in double precision, or None."""
    actual, expected = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    assert len(actual) == len(expected), f"{len(actual)} results, not {len(expected)}"
    reference = functools.cache(reference)
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        try:
            _compare_metadata(got, wanted)
            if values:
                _compare_values(info, got, wanted, lambda i=index: _leaf(reference(), i))
        except AssertionError as error:
            raise AssertionError(f"result {index}: {error}") from None


def _leaf(tree, index):
    return None if tree is None else pytree.tree_leaves(tree)[index]


def _compare_metadata(got, wanted):
    def describe(x):
        return (x.dtype, list(x.shape), x.layout) if isinstance(x, torch.Tensor) else type(x)

    assert describe(got) == describe(wanted), f"{describe(got)}, not {describe(wanted)}"


def _compare_values(info, got, wanted, reference):
    if isinstance(wanted, float | complex):
        got, wanted = torch.tensor(got), torch.tensor(wanted)
    if not isinstance(wanted, torch.Tensor):
        assert got == wanted, f"{got!r}, not {wanted!r}"
        return
    if wanted.layout != torch.strided:
        got, wanted = got.to_dense(), wanted.to_dense()
    rtol, atol = default_tolerances(wanted.dtype)
    if wanted.is_floating_point() or wanted.is_complex():
        rtol, atol = map(max, (rtol, atol), declared_tolerance(info, wanted.dtype))
    try:
        torch.testing.assert_close(got, wanted, rtol=rtol, atol=atol, equal_nan=True)
    except AssertionError:
        if not (rtol and _is_as_accurate(got, wanted, reference(), rtol, atol)):
            raise


def _is_as_accurate(got, wanted, exact, rtol, atol):
    """Whether `got` is about as near to the double-precision answer as the CPU's own is."""
    if not isinstance(exact, torch.Tensor) or exact.shape != wanted.shape:
        return False
    if exact.dtype == wanted.dtype:
        return False
    got, wanted, exact = got.to(exact.dtype), wanted.to(exact.dtype), exact.detach().to_dense()
    cpu_error = (wanted - exact).abs().nan_to_num(0, 0, 0).max().item()
    near_cpu = torch.isclose(got, wanted, rtol, atol, equal_nan=True)
    near_exact = torch.isclose(got, exact, rtol, atol + ERROR_FACTOR * cpu_error)
    return bool((near_cpu | near_exact).all())
