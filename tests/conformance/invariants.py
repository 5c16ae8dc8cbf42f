"""What is compared where more than one answer is right. All of it runs on the host."""

import torch

# Their results hold memory that nothing has written.
UNINITIALIZED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}


def _gram(matrix):
    return matrix.mH @ matrix


def _svd(sample, u, s, vh):
    k = s.shape[-1]
    return s, (u[..., :k] * s.unsqueeze(-2)) @ vh[..., :k, :], _gram(u), _gram(vh.mH)


def _eigh(sample, values, vectors):
    return values, (vectors * values.unsqueeze(-2)) @ vectors.mH, _gram(vectors)


def _spectrum(values):
    """Sorted along a slanted line, on which conjugate pairs do not tie."""
    return values.gather(-1, (values.real + 0.37 * values.imag).argsort(-1))


def _eig(sample, values, vectors):
    residual = sample.input.to(vectors.dtype) @ vectors - vectors * values.unsqueeze(-2)
    scale = values.abs().sum(-1)[..., None, None] + 1
    return _spectrum(values), residual / scale, torch.linalg.vector_norm(vectors, dim=-2)


def _qr(sample, q, r):
    return (r.abs(), q @ r, _gram(q)) if q.numel() else (r.abs(), q)


def _topk(sample, values, indices):
    """Which of equal elements is taken is open, and so is the order under sorted=False."""
    if not values.ndim:
        return values, indices
    named = dict(zip(("k", "dim", "largest", "sorted"), sample.args, strict=False)) | sample.kwargs
    dim = named.get("dim", -1)
    repeats = indices.sort(dim).values.diff(dim=dim).eq(0).any()
    points_at_values = sample.input.gather(dim, indices).eq(values).all()
    return values if named.get("sorted", True) else values.sort(dim)[0], points_at_values, repeats


def _kthvalue(sample, values, indices):
    if not sample.input.ndim:
        return values, indices
    named = dict(zip(("k", "dim", "keepdim"), sample.args, strict=False)) | sample.kwargs
    dim = named.get("dim", -1)
    places = indices if named.get("keepdim") else indices.unsqueeze(dim)
    return values, sample.input.gather(dim, places)


def _resized(sample, result):
    return result.flatten()[: sample.input.numel()]


INVARIANTS = {
    "linalg.svd": _svd,
    "svd": lambda sample, u, s, v: _svd(sample, u, s, v.mH),
    "linalg.eigh": _eigh,
    "linalg.eig": _eig,
    "linalg.eigvals": lambda sample, values: _spectrum(values),
    "linalg.qr": _qr,
    "qr": _qr,
    "kthvalue": _kthvalue,
    "topk": _topk,
    "resize_": _resized,
    "resize_as_": _resized,
}
