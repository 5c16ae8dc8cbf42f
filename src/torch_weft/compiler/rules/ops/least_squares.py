"""Least squares. The shapes of the results depend on the driver and, for some, on the rank."""

import torch
from torch import Tensor

from torch_weft.compiler.rules.table import aten, composite

_DRIVERS = ("gels", "gelsy", "gelsd", "gelss")


def _by_qr(a: Tensor, b: Tensor) -> Tensor:
    """For matrices of full rank."""
    is_tall = a.shape[-2] >= a.shape[-1]
    q, r = torch.linalg.qr(a if is_tall else a.mH)
    is_pivot = r.diagonal(dim1=-2, dim2=-1) != 0
    first_zero = is_pivot.cumprod(-1).sum(-1) + 1
    info = first_zero.masked_fill(is_pivot.all(-1), 0).int()
    aten._linalg_check_errors(info, "torch.linalg.lstsq", is_matrix=a.ndim == 2)
    if is_tall:
        return torch.linalg.solve_triangular(r, q.mH @ b, upper=True)
    return q @ torch.linalg.solve_triangular(r.mH, b, upper=False)


def _by_svd(a: Tensor, b: Tensor, rcond: float | None) -> tuple[Tensor, Tensor, Tensor]:
    """The solution of least norm, the rank, and the singular values."""
    u, values, vh = torch.linalg.svd(a, full_matrices=False)
    eps = torch.finfo(a.dtype).eps
    rcond = eps * max(a.shape[-2:]) if rcond is None else eps / 2 if rcond < 0 else rcond
    counts = values > rcond * values[..., :1]
    inverses = values.reciprocal().masked_fill(~counts, 0)
    return vh.mH @ (inverses[..., None] * (u.mH @ b)), counts.sum(-1), values


@composite(aten.linalg_lstsq)
def lstsq(a: Tensor, b: Tensor, rcond: float | None, driver: str | None) -> tuple[Tensor, ...]:
    driver = "gelsy" if driver is None else driver.lower()
    if driver not in _DRIVERS:
        raise RuntimeError(f"torch.linalg.lstsq: driver must be one of {_DRIVERS}, not {driver!r}")
    if a.ndim < 2 or a.ndim - b.ndim not in (0, 1):
        raise RuntimeError(
            "torch.linalg.lstsq: input must have at least 2 dimensions, and other as many or one "
            f"fewer, but they have {a.ndim} and {b.ndim}"
        )
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    b = b[..., None] if is_vector else b
    rows, columns = a.shape[-2:]

    residuals, values = (a.new_empty(0, dtype=a.dtype.to_real()) for _ in range(2))
    if driver == "gels":
        # For a matrix of zeros LAPACK reports no failure, and gives zeros throughout.
        is_zero = (a == 0).flatten(-2).all(-1)[..., None, None]
        a = torch.where(is_zero, torch.eye(rows, columns, dtype=a.dtype, device=a.device), a)
        b = torch.where(is_zero, 0, b)
        x, rank = _by_qr(a, b), a.new_empty(0, dtype=torch.int64)
    elif driver == "gelsy":
        x, rank, _ = _by_svd(a, b, rcond)
    else:
        x, rank, values = _by_svd(a, b, rcond)
    if rows > columns and driver != "gelsy" and (driver == "gels" or (rank == columns).all()):
        residuals = (a @ x - b).abs().square().sum(-2)
    return x[..., 0] if is_vector else x.mT.contiguous().mT, residuals, rank, values
