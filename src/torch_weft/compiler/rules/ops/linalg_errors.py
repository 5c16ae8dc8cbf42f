"""Turns LAPACK's `info` into `LinAlgError`, without waiting for it."""

from types import NotImplementedType

import torch

from torch_weft.compiler.rules.dtypes import Array
from torch_weft.compiler.rules.matrices import check_info
from torch_weft.compiler.rules.table import aten, composite, rule

# PyTorch's own check gives a plain RuntimeError for LU and an internal assertion for LDL.
# This one has no kernel but its rule, so it raises the same in every mode.
torch.library.define("weft::check_factorization", "(Tensor info, str name) -> ()")
check_factorization = torch.ops.weft.check_factorization.default
rule(check_factorization, can_fail=True, probe=False, infer=lambda *_: None)(check_info)


@composite(aten._linalg_check_errors)
def route_factorizations(
    info: torch.Tensor, name: str, is_matrix: bool
) -> NotImplementedType | None:
    return check_factorization(info, name) if "_factor" in name else NotImplemented


@rule(aten._linalg_check_errors, can_fail=True, probe=False, infer=lambda *_, **__: None)
def check_errors(info: Array, name: str, is_matrix: bool) -> None:
    check_info(info.reshape(() if is_matrix else (info.size,)), name)
