"""Compares many named cases with the CPU in one program, and reports every one that differs."""

import torch
from torch.utils import _pytree as pytree

import torch_weft


def assert_all_match_cpu(cases, **tolerances):
    """`cases` maps a name to (function, *CPU tensors)."""
    uploaded = {id(x): x.to("weft") for _, *inputs in cases.values() for x in inputs}
    actual = torch_weft.to_host(
        [pytree.tree_leaves(f(*(uploaded[id(x)] for x in inputs))) for f, *inputs in cases.values()]
    )
    failures = []
    for (name, (function, *inputs)), results in zip(cases.items(), actual, strict=True):
        for got, wanted in zip(results, pytree.tree_leaves(function(*inputs)), strict=True):
            try:
                torch.testing.assert_close(got, wanted, equal_nan=True, **tolerances)
            except AssertionError as error:
                failures.append(f"{name}: {_first_differences(got, wanted, inputs) or error}")
    assert not failures, "\n".join(failures)


def _first_differences(got, wanted, inputs):
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return None
    differs = ~torch.isclose(got, wanted, atol=1e-5, equal_nan=True)
    columns = [x.expand(got.shape) for x in inputs if x.ndim == got.ndim and _fits(x, got)]
    rows = zip(*(x[differs][:4].tolist() for x in (*columns, got, wanted)), strict=True)
    return "; ".join(f"{arguments} gave {a}, not {b}" for *arguments, a, b in rows)


def _fits(x, result):
    return all(n in (1, m) for n, m in zip(x.shape, result.shape, strict=True))
