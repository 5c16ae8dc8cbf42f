"""Turns an entry of the database into cases: programs that run on either device."""

import copy
import dataclasses
import functools
from collections.abc import Callable

import torch
from torch.utils import _pytree as pytree

from tests.conformance.direct_samples import Maker
from tests.conformance.invariants import INVARIANTS, UNINITIALIZED
from tests.conformance.placement import Placement


@dataclasses.dataclass
class Case:
    sample: object
    run: Callable  # takes a Placement
    raises: bool = False  # the CPU's answer is an exception
    has_values: bool = True
    invariant: Callable | None = None


def _tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _arguments(info, sample, place):
    args = place([sample.input, *sample.args])
    if info.name == "tensor_split":  # it wants its indices on the CPU, whatever the device
        args[1:] = sample.args
    return args, place(dict(sample.kwargs))


def _call(info, sample, place):
    args, kwargs = _arguments(info, sample, place)
    return info(*args, **kwargs)


def _case(info, sample, run, **changes):
    invariant = INVARIANTS.get(info.name)
    case = Case(
        sample,
        functools.partial(run, info, sample),
        has_values=info.name not in UNINITIALIZED,
        invariant=invariant and (lambda result: invariant(sample, *_tensors(result))),
    )
    return dataclasses.replace(case, **changes)


def _samples(info, dtype, **options):
    return info.sample_inputs("cpu", dtype, **options) if info.supports_dtype(dtype, "cpu") else ()


def _usual_dtype(info, first=torch.float32):
    choices = (first, torch.float32, torch.int64, torch.complex64, torch.bool)
    return next((dtype for dtype in choices if info.supports_dtype(dtype, "cpu")), first)


def forward(info, dtype=None):
    return [_case(info, sample, _call) for sample in _samples(info, dtype or _usual_dtype(info))]


def non_contiguous(info):
    # The meaning of these depends on the strides, or their inputs have none.
    if "as_strided" in info.name or info.name.startswith(("resize_", "sparse.")):
        return []
    samples = _samples(info, _usual_dtype(info))
    return [_case(info, sample.noncontiguous(), _call) for sample in samples]


def in_place(info):
    def run(info, sample, place):
        (first, *args), kwargs = _arguments(info, sample, place)
        first = pytree.tree_map_only(torch.Tensor, torch.clone, first)
        returned = info.inplace_variant(first, *args, **kwargs)
        return first, returned is first

    samples = _samples(info, _usual_dtype(info)) if info.inplace_variant else ()
    return [_case(info, s, run, raises=s.broadcasts_input, invariant=None) for s in samples]


def out(info):
    """By turns: a destination with gaps between its elements, and an empty one that must grow."""

    def run(grows, info, sample, place):
        def destination(like):
            if grows:
                return place(like.new_empty(0))
            return place(like.new_ones(*like.shape, 2)[..., 1])

        like = _call(info, sample, Placement("cpu", place.widen))
        outs = destination(like) if torch.is_tensor(like) else tuple(map(destination, like))
        args, kwargs = _arguments(info, sample, place)
        returned = info(*args, **kwargs, out=outs)
        assert all(a is b for a, b in zip(_tensors(returned), _tensors(outs), strict=False))
        # Some CPU kernels ignore the strides of `out`, so the functional form is the oracle.
        return like if place.device == "cpu" else outs

    samples = _samples(info, _usual_dtype(info)) if info.supports_out else ()
    return [_case(info, s, functools.partial(run, i % 2)) for i, s in enumerate(samples)]


def _gradients_of(results, inputs, place):
    outputs = [t for t in _tensors(results) if t.requires_grad]
    generator = torch.Generator().manual_seed(0)
    cotangents = [
        place(
            torch.randn(
                t.shape,
                generator=generator,
                dtype=torch.complex64 if t.is_complex() else torch.float32,
            )
        ).to(t.dtype)
        for t in outputs
    ]
    leaves = [t for t in _tensors(inputs) if t.requires_grad]
    if not outputs:
        return []
    return torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True)


def gradients(info):
    def run(info, sample, place):
        args, kwargs = _arguments(info, sample, place)
        if (
            getattr(info.gradcheck_wrapper, "__name__", "") == "wrapper_set_seed"
        ):  # it would hide the draws
            results = info(*args, **kwargs)
        else:
            results = info.gradcheck_wrapper(info.op, *args, **kwargs)
        return _gradients_of(sample.output_process_fn_grad(results), (args, kwargs), place)

    dtype = _usual_dtype(info, torch.float64)
    if not info.supports_autograd or dtype not in info.supported_backward_dtypes("cpu"):
        return []
    return [_case(info, s, run, invariant=None) for s in _samples(info, dtype, requires_grad=True)]


def errors(info):
    found = info.error_inputs("cpu") if info.error_inputs_func else ()
    return [_case(info, error.sample_input, _call, raises=True) for error in found]


def foreach(info):
    """The functional form, then the in-place one."""

    def run(function, info, sample, place):
        args, kwargs = _arguments(info, sample, place)
        kwargs.pop("disable_fastpath", None)
        if torch.is_tensor(kwargs.get("scalars")):  # it must be on the CPU, whatever the device
            kwargs["scalars"] = sample.kwargs["scalars"]
        return function(*args, **kwargs), args[0]

    samples = list(_samples(info, torch.float32, num_input_tensors=[2]))
    forms = filter(None, (info.method_variant, info.inplace_variant))
    return [_case(info, s, functools.partial(run, form)) for form in forms for s in samples]


def modules(info):
    """The output, the gradients and the buffers, in training and in evaluation."""

    def run(sample, training, place):
        def copied(value):
            return copy.deepcopy(value) if isinstance(value, torch.nn.Module) else value

        given = sample.constructor_input
        args, kwargs = pytree.tree_map(copied, (given.args, given.kwargs))
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            module = info.module_cls(*copy.deepcopy(args), **copy.deepcopy(kwargs))
            if info.is_lazy:
                module(*sample.forward_input.args, **sample.forward_input.kwargs)
        module.to(place.device, place(torch.float32)).train(training)
        args, kwargs = place((sample.forward_input.args, sample.forward_input.kwargs))
        results = module(*args, **kwargs)
        grads = _gradients_of(results, (args, kwargs, list(module.parameters())), place)
        return results, grads, list(module.buffers())

    return [
        Case(sample.desc, functools.partial(run, sample, training))
        for training in ((True, False) if info.train_and_eval_differ else (True,))
        for sample in info.module_inputs_func(
            info, device="cpu", dtype=torch.float32, requires_grad=True, training=training
        )
        if sample.forward_input is not None
    ]


def direct(info):
    return [Case("", lambda place, call=call: call(Maker(place))) for call in info.calls]
