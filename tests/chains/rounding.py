"""Other results that the CPU might as well have given.

One run shows little of the CPU's error: an element can be right by luck, and in float64 there is
nothing wider to compare with. So the judge runs a chain again with each operator, backward ones
too, rounded in another way that is as good. Sums and quotients of two numbers are left alone, and
equal products stay equal, so they still cancel. What docs/reference/limits.md allows is
drawn here as well: flushed denormals, the sign of zero, and one rounding in half precision.
"""

import math
from random import Random

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

_ULPS = 3  # the error of a good library's function
_HALVES = (torch.float16, torch.bfloat16)


def _names(text):
    return frozenset(text.split())


_CORRECTLY_ROUNDED = _names("add sub rsub div sqrt reciprocal")
# These choose or move values, and round nothing but for a cast.
_EXACT = _names("""
    _to_copy _unsafe_view abs amax amin arange cat ceil clamp clamp_min clone constant_pad_nd copy
    cummax cummin diagonal_backward embedding empty empty_like eye fill flip floor full gather
    hardtanh hardtanh_backward index index_fill index_select masked_fill max max_pool2d_with_indices
    max_pool3d_with_indices maximum median min minimum nan_to_num neg new_empty new_empty_strided
    new_zeros ones ones_like reflection_pad1d reflection_pad2d relu repeat replication_pad1d
    replication_pad2d roll round scalar_tensor scatter select_backward sgn sign slice_backward sort
    stack threshold_backward topk tril triu trunc upsample_nearest1d upsample_nearest2d
    upsample_nearest3d where zero zeros zeros_like
""")
_AT_MOST_ONE = _names("tanh sigmoid sin cos erf _softmax _safe_softmax")
# A flat row has no spread, however large its mean: here equal values must stay equal.
_CENTERED = _names("native_layer_norm native_group_norm native_batch_norm var std")
# These add a small term to 1 on the way, so their error does not shrink with their result.
_ERROR_AT_ONE = _names("""
    _log_softmax logsumexp logcumsumexp logaddexp binary_cross_entropy_with_logits
""")
_ERROR_AT_FIRST_OPERAND = _names("""
    gelu gelu_backward silu_backward mish_backward hardswish_backward log_sigmoid_backward
    binary_cross_entropy_with_logits
""")
_PRODUCTS = _names("mm bmm mv dot convolution convolution_backward")
_SUMS_IN_A_ROW = _PRODUCTS | _names("_softmax _safe_softmax")
_ALONG_AN_AXIS = _names("cumsum cumprod logcumsumexp _softmax _safe_softmax _log_softmax")


class Undefined(Exception):
    """The chain does something for which no result is promised."""


def sample(chain, seed):
    arguments = chain.arguments()
    # In plain operators, attention's backward pass reads the very weights of its forward pass.
    with sdpa_kernel(SDPBackend.MATH), _OtherRounding(seed):
        return chain.run("cpu", arguments)


def run_if_defined(chain):
    arguments = chain.arguments()
    with _OnlyDefined():
        return chain.run("cpu", arguments)


def is_float(value):
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


class _OnlyDefined(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        _refuse_undefined(op, args, kwargs or {})
        return op(*args, **kwargs or {})


class _OtherRounding(TorchDispatchMode):
    def __init__(self, seed):
        super().__init__()
        self.random = Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.flushes = seed % 2 == 0
        self.flips_zeros = seed % 4 >= 2
        self.is_ideal = seed == 1  # each operator's exact result, rounded once
        self.product_error = torch.zeros(())  # of the last batched product
        self.hash_key = self.random.getrandbits(62) | 1
        self.coarsest = 0.0  # the largest epsilon so far

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = _name(op)
        _refuse_undefined(op, args, kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view":
            return op(*args, **kwargs)
        flushes = self.flushes and self.random.random() < 0.8
        floats = [x for x in tree_leaves(args) if is_float(x)]
        self.coarsest = max([self.coarsest, *(_epsilon(x) for x in floats if x.dtype in _HALVES)])
        is_complex = any(x.is_complex() for x in floats)
        is_exact = name in _EXACT and not (is_complex and name in ("abs", "sgn"))
        # Copied first, since the operator may write to them.
        operands = None if is_exact else tree_map(_widened, args)
        torch.set_flush_denormal(flushes)
        try:
            results = op(*args, **kwargs)
            outputs = tree_leaves(results)
            if operands and any(map(is_float, outputs)):
                is_product = name == "mul" or (name == "pow" and _is_two(args[1]))
                is_plain = name in _CORRECTLY_ROUNDED and kwargs.get("alpha", 1) == 1
                if self.is_ideal:
                    others = tree_leaves(op(*tree_map(_widest, operands), **kwargs))
                elif is_product and not is_complex:
                    others = [self._rounded_either_way(op(*operands))]
                elif is_plain and not is_complex:
                    others = [op(*operands, **kwargs)]  # half precision, rounded once
                else:
                    others = self._disturbed(op, name, operands, kwargs, outputs[0])
                for output, other in zip(outputs, others, strict=True):
                    if is_float(output) and other is not None:
                        output.copy_(other)
        finally:
            torch.set_flush_denormal(False)
        for output in outputs:
            if is_float(output) and output.element_size() > 1 and "empty" not in name:
                self._vary_zeros(output, flushes)
        return results

    def _disturbed(self, op, name, operands, kwargs, result):
        """A stable algorithm gives nearly the right result for nearly the right operands."""
        # Rounding errors in a sum of n terms add up like a random walk.
        terms = _terms(name, operands, result)
        ulps = _ULPS + math.sqrt(terms) / 2
        if name == "pow" and result.is_complex():  # the CPU goes by the logarithm
            ulps += result.abs().log().abs().nan_to_num(0, 0, 0).amax().item()
        if name in _CENTERED:
            nearby = (self._nudged_by_value(operands[0]), *operands[1:])
        else:
            operand_ulps = 1 if "softmax" in name and "backward" not in name else ulps
            nudge = lambda x: self._nudged(x, operand_ulps)  # noqa: E731
            nearby = tree_map_only(torch.Tensor, nudge, operands)
            if name == "pow":  # a negative base needs its whole exponent
                nearby = (nearby[0], operands[1])
        others = [self._nudged(x, ulps) for x in tree_leaves(op(*nearby, **kwargs))]
        # Over distant axes the CPU's own sum is one loop, and in float64 nothing wider shows that.
        is_own_loop = name == "sum" and result.dtype == torch.float64 and _has_axes_apart(operands)
        is_in_a_row = name in _SUMS_IN_A_ROW or is_own_loop
        if is_in_a_row and all(_repeats(x) for x in operands if is_float(x)):
            # Equal terms round the same way each time, so their errors do not cancel.
            others = [self._nudged(x, terms / 4) for x in others]
        first = others[0]
        if is_float(first) and result.dtype in _HALVES:
            first = others[0] = self._nudged(first, _epsilon(result) / _epsilon(first))
        if name == "_safe_softmax":
            first = others[0] = self._as_fused_attention(first, operands[0])
        if self.flushes and is_float(first):  # each term and each partial sum may be flushed
            least = torch.finfo(first.dtype).tiny * self.random.choice([1, 4 * terms])
            first += (
                self._noise(first, (terms > 1) / _epsilon(first)) * torch.finfo(first.dtype).tiny
            )
            first.masked_fill_(first.abs() < least, 0)
        if name == "bmm":
            self.product_error = first - result
        if name == "_softmax_backward_data" and self.product_error.numel() == first.numel():
            # Fused attention gets the weighted mean of this gradient from a product of its own.
            error = operands[1] * self.product_error.view_as(first).nan_to_num(0, 0, 0)
            first += operands[1] * error.sum(operands[2], keepdim=True)
        if name.endswith("_norm") and result.dtype == torch.float64 and not _repeats(operands[0]):
            first += self._noise(first, ulps)  # the CPU's own mean, which nothing wider checks
        if name in _CENTERED and name.endswith("_norm") and not _repeats(operands[0]):
            # A mean that is added up in float32 is off by a part of the spread's last place.
            first += self._noise(first, 0.5) * first.abs().nan_to_num(0, 0, 0).median()
        if name in _AT_MOST_ONE and not first.is_complex():
            first.clamp_(-1, 1)
        if name in _ERROR_AT_ONE:
            first += self._noise(first, ulps)
        if name in _ERROR_AT_FIRST_OPERAND and first.shape == operands[0].shape:
            first += self._noise(first, ulps) * operands[0].nan_to_num(0, 0, 0)
            if name == "gelu" and self.flushes:  # what is below that error may be lost whole
                first.masked_fill_(first.abs() < ulps * _epsilon(first) * -operands[0], 0)
        return others

    def _as_fused_attention(self, weights, scores):
        """Fused kernels round the weights to the operands' dtype, and save a rounded logsumexp."""
        rounded_away = _epsilon(scores) * scores.amax(-1, keepdim=True).abs()
        error = rounded_away.minimum(-weights.amax(-1, keepdim=True).log()).nan_to_num(0, 0, 0)
        weights = weights * (1 + error * self._noise(error, 1 / _epsilon(error)))
        return self._nudged(weights, self.coarsest / _epsilon(weights))

    def _noise(self, like, ulps):
        """Partly shared by all elements, as the errors of equal values are."""
        own = torch.rand(like.shape, dtype=like.dtype, generator=self.generator) * 2
        own -= 1 + 1j if like.is_complex() else 1
        return (own + self.random.uniform(-1, 1)) * (ulps / 2 * _epsilon(like))

    def _nudged(self, x, ulps):
        if not is_float(x):
            return x
        return torch.where(x.isfinite(), x + x * self._noise(x, ulps), x)

    def _nudged_by_value(self, x):
        if x.is_complex():
            return torch.complex(self._nudged_by_value(x.real), self._nudged_by_value(x.imag))
        values, places = x.unique(return_inverse=True)
        return self._nudged(values, _ULPS)[places]

    def _rounded_either_way(self, product):
        """A fused multiply-add skips this rounding. Equal and opposite products stay so."""
        bits = product.abs().view(torch.int32 if product.dtype == torch.float32 else torch.int64)
        hashed = bits.long() * self.hash_key
        step = (hashed >> 40) % 3 - 1
        moved = (bits + step.to(bits.dtype)).view(product.dtype).copysign(product)
        return moved.where(moved.isfinite() & product.isfinite() & (product != 0), product)

    def _vary_zeros(self, output, flushes):
        parts = (
            torch.view_as_real(output) if output.is_complex() and not output.is_conj() else output
        )
        if parts.is_complex():
            return
        if flushes and parts.dtype != torch.float16:  # which is normal in float32
            parts.copy_(parts.where(~(parts.abs() < torch.finfo(parts.dtype).tiny), parts * 0))
        if self.flips_zeros:
            flips = torch.rand(parts.shape, generator=self.generator) < self.random.choice(
                [0, 0.5, 1]
            )
            parts.copy_(torch.where(flips & (parts == 0), -parts, parts))


def _name(op):
    return op.overloadpacket.__name__.removesuffix("_")


def _epsilon(x):
    return torch.finfo(x.dtype).eps


def _repeats(x):
    return len(x.real.unique()) <= 1 + x.numel() // 64


def _has_axes_apart(operands):
    x, axes = (*operands, None)[:2]
    summed = sorted(axis % max(x.dim(), 1) for axis in axes or ())
    return bool(summed) and summed[-1] - summed[0] >= len(summed)


def _is_two(exponent):
    return not isinstance(exponent, torch.Tensor) and exponent == 2


def _widened(x):
    if not isinstance(x, torch.Tensor):
        return torch.float32 if isinstance(x, torch.dtype) and x in _HALVES else x
    return x.float() if x.dtype in _HALVES else x.clone()


def _widest(x):
    is_narrow = isinstance(x, torch.dtype) and x in (torch.float32, torch.complex64)
    if is_narrow:
        return torch.promote_types(x, torch.float64)
    return x.to(_widest(x.dtype)) if is_float(x) else x


def _overlaps_itself(x):
    if x.is_contiguous():
        return False
    addresses = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    return len(addresses.unique()) < x.numel()


def _terms(name, operands, result):
    """About how many terms are added up for one element of the result."""
    first = operands[0]
    if name in ("mm", "bmm", "mv", "dot"):
        return first.shape[-1]
    if name in ("addmm", "addmv", "baddbmm"):
        return operands[1].shape[-1]
    if name in _ALONG_AN_AXIS:
        return first.shape[operands[1]] if first.dim() else 1
    if name.endswith("softmax_backward_data"):
        return first.shape[operands[2]] if first.dim() else 1
    if name == "convolution":
        return operands[1].numel() // result.shape[1]
    if name.startswith("native_layer_norm"):
        return math.prod(operands[1 + name.endswith("backward")])
    if name.startswith(("native_batch_norm", "native_group_norm", "convolution")):
        return first.numel() // first.shape[1]
    largest = max((x.numel() for x in operands if isinstance(x, torch.Tensor)), default=0)
    return largest // max(1, result.numel()) if isinstance(result, torch.Tensor) else 1


def _refuse_undefined(op, args, kwargs):
    name = _name(op)
    writes = op.overloadpacket.__name__.endswith("_") and torch.Tag.inplace_view not in op.tags
    if writes and name not in ("fill", "zero") and _overlaps_itself(args[0]):
        raise Undefined("several elements of a tensor that is written share one address")
    if name in ("_to_copy", "copy"):
        source, dtype = (
            (args[1], args[0].dtype) if name == "copy" else (args[0], kwargs.get("dtype"))
        )
        is_integer = dtype and not (
            dtype.is_floating_point or dtype.is_complex or dtype == torch.bool
        )
        if is_integer and is_float(source):
            values, limits = source.real.double(), torch.iinfo(dtype)
            if not ((values > limits.min - 1.0) & (values < limits.max + 1.0)).all():
                raise Undefined("a float is converted to an integer dtype that cannot hold it")
    if name == "sigmoid" and args[0].is_complex() and (-args[0]).exp().isinf().any():
        raise Undefined("the CPU's complex sigmoid overflows to NaN where the result is 0")
    is_signed_integer = name == "abs" and not is_float(args[0]) and args[0].dtype.is_signed
    if is_signed_integer and (args[0] == torch.iinfo(args[0].dtype).min).any():
        raise Undefined("the lowest integer has no absolute value")
