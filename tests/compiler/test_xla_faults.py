"""Combinations and sizes at which XLA goes wrong, unless a pass steps in."""

import dataclasses
import itertools
import math
import platform
import re
import subprocess
import tomllib
from contextlib import nullcontext

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torch_weft
from tests.compiler.listings import recorded
from tests.helpers import ROOT, assert_same, run_python
from tests.ops.batches import assert_all_match_cpu
from tests.ops.gradients import assert_cases_match_cpu
from torch_weft.compiler import pipeline
from torch_weft.compiler.correctness.exponentials_of_nan import exponentials_of_nan
from torch_weft.compiler.correctness.low_rank_reductions import low_rank_reductions
from torch_weft.compiler.correctness.stored_updates import stored_updates
from torch_weft.compiler.correctness.wide_barriers import wide_barriers
from torch_weft.platforms import CPU

sdpa = F.scaled_dot_product_attention
RANK_SEVEN = (3, 1, 2, 2, 8, 8, 8)


def column_sums(matrix, points):
    return (matrix @ points.T).sum(0)


def shifted_down(x):
    y = x + 1
    y[1:] = y[:-1].clone()
    return y[None].clone()


def shifted_along_rows(x):
    y = x.clone()
    y[:, 2:] = y[:, :-2] * y[:, 1:-1]
    return y.flatten().clone()


def flipped_rows(x):
    y = x + 1
    y[1:] = y[1:].flip(0)
    return y[None].clone()


def exponential_of_nan(x):
    return F.softplus(x * math.nan)


def test_reductions_of_wide_products(compiled):
    matrix, points = torch.randn(3, 3), torch.randn(40_000, 3)
    cases = {
        "sum": column_sums,
        "maximum": lambda m, p: (m @ p.T).amax(0),
        "norm": lambda m, p: (m @ p.T + 1).norm(dim=0),
        "softmax": lambda m, p: (m @ p.T).softmax(0),
        "batched": lambda m, p: (m.expand(2, 3, 3) @ p.view(2, -1, 3).mT).mean(1),
        "float64": lambda m, p: column_sums(m.double(), p.double()),
        "convolution": lambda m, p: F.conv1d(p.T[None], m[..., None]).sum(1),
    }
    assert_all_match_cpu({name: (f, matrix, points) for name, f in cases.items()})


def test_work_that_follows_a_sum_or_a_product_with_a_vector(compiled):
    def draw(*shapes):
        return [torch.randint(-4, 5, shape).float() for shape in shapes]

    tall = draw((16384, 1, 3), (1, 3), (3, 1))
    cases = {
        "outer product": (lambda x, v, w: F.linear(v @ x.mT, w), *tall),
        "outer product of a sum": (lambda x, v, w: x.sum(-1) @ w.T, *tall),
        "two products": (
            lambda x, a, b: b @ (a @ x.sum(0, keepdim=True).mT).mT,
            *draw((8, 8, 11, 6), (8, 6), (8, 11)),
        ),
        "product, then a vector": (
            lambda m, p, v: (m @ p.T).T[:, None] @ v.expand(len(p), 3, 1),
            *draw((3, 3), (40_000, 3), (3, 1)),
        ),
    }
    assert_all_match_cpu(cases, rtol=0, atol=0)


def test_two_products_and_a_sum_give_the_same_at_every_launch(compiled):
    inputs = torch.randn(40_000, 4), torch.randn(4, 5), torch.randn(5, 3)
    x, a, b = (tensor.to("weft") for tensor in inputs)
    expected = (inputs[0].double() @ inputs[1].double() @ inputs[2].double()).sum(0).float()
    for _ in range(100):
        assert_same((x @ a @ b).sum(0), expected, rtol=1e-4, atol=1e-2)


def test_sums_of_equal_terms_keep_their_last_bits(compiled):
    small, tall = torch.full((4, 33, 8), 53.29), torch.full((400_000, 2, 1), 53.29)
    cases = {
        "several axes": (torch.sum, small),
        "several sums": (lambda x: x.sum(-1).sum(-1).sum(-1), small),
        "products": (lambda x, y: (x * y).sum(0), tall, tall + 1),
    }
    assert_all_match_cpu(cases, rtol=1.3e-6, atol=0)
    apart = torch.full((4096, 2, 3), 0.1)
    assert_same(apart.to("weft").sum((0, 2)), torch.full((2,), 1228.8), rtol=1.3e-6, atol=0)
    # In float64, since on some processors the CPU's own float32 product loses eleven bits.
    x = torch.randn(32_767, 2) + 30_000
    thin_product = torch.ones(2, len(x)).to("weft") @ x.to("weft")
    assert_same(thin_product, x.double().sum(0).repeat(2, 1).float(), rtol=1.3e-6, atol=0)


def test_deviations_whose_squares_leave_the_range(compiled):
    x = torch.randn(3, 50) * torch.tensor([[1e20], [1e-25], [8e18]])
    cases = {"std": lambda x: torch.std_mean(x, 1), "var": lambda x: x[::2].var(1)}
    assert_all_match_cpu({name: (f, x) for name, f in cases.items()}, rtol=1e-5, atol=0)


def test_the_gradient_of_gelu_where_tanh_is_nearly_one(compiled):
    def slope(x):
        return torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate="tanh")

    x = torch.linspace(-7, 7, 301)
    assert_same(slope(x.to("weft")), slope(x.double()).float(), rtol=0, atol=5e-7)


def test_a_convolution_asked_for_its_bias_gradient_alone(compiled):
    def bias_gradient(x, weight):
        bias = torch.zeros(2, device=x.device, requires_grad=True)
        return torch.autograd.grad(F.conv1d(x, weight, bias, groups=2).sum(), bias)

    assert_all_match_cpu({"grouped": (bias_gradient, torch.randn(2, 2), torch.randn(2, 1, 2))})


def test_reductions_of_high_rank(compiled):
    a, b = torch.randn(2, *RANK_SEVEN)
    wide, narrow = torch.randn(5, 4, 6, 3, 3, 3, 3, 3), torch.randn(5, 4, 6, 1, 1, 1, 1, 1)
    cases = [
        (lambda a, b: (a * b).sum(3), a, b),
        (lambda a, b: (a * b).sum(2), wide, narrow),
        (lambda a, b: (a * b).flatten(4).mean(3), a, b),
        (lambda a, b: (a * b).softmax(3), a, b),
        (lambda a: a.var((0, 3)), a),
        (lambda a, b: (a * b).amax(2), wide, narrow),
    ]
    assert_cases_match_cpu(cases, atol=1e-4, rtol=1e-5)  # a gradient sums 243 terms


def test_shifted_writes_inside_one_tensor(compiled):
    ramp = torch.arange(128).view(8, 16)
    inputs = [ramp, ramp.int(), ramp.to(torch.uint8), ramp % 3 == 0, ramp.float(), ramp.bfloat16()]
    functions = (shifted_down, shifted_along_rows, flipped_rows)
    assert_all_match_cpu({f"{f.__name__} {x.dtype}": (f, x) for f in functions for x in inputs})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_products_are_rounded_before_they_are_added(dtype, compiled):
    x = torch.randn(4, 1100, dtype=dtype).abs() + 1
    cases = {
        "squares": lambda a, b: (a * a - b * b).sqrt(),
        "powers": lambda a, b: (a**2 - b**2).sqrt(),
        "negated": lambda a, b: (-(a * a) + b * b).sqrt(),
        "through a view": lambda a, b: ((a * a).T - (b * b).T).sqrt(),
        "through a selection": lambda a, b: (torch.where(a > 0, a * a, 0) - b * b).sqrt(),
        "through a concatenation": lambda a, b: torch.cat([a * a, b]) - torch.cat([b * b, a]),
        "outer": lambda a, b: a[:, :1] @ a[:1] - b[:, :1] * b[:1],
        "summed": lambda a, b: (a * a - b * b).sum(1),
    }
    assert_all_match_cpu({name: (f, x, x.clone()) for name, f in cases.items()}, rtol=0, atol=0)


@pytest.mark.parametrize("columns", [9, 5000])
def test_softmax_and_its_kin_of_huge_finite_scores(columns, compiled):
    x = torch.randn(6, columns) * 1e11
    functions = [
        lambda x: (x * 0.3).softmax(-1),
        lambda x: (x / 0.7).log_softmax(-1),
        lambda x: (x * 0.3).logsumexp(-1),
        lambda x: (x * 0.3).masked_fill(x < 0, -math.inf).amax(-1, keepdim=True) - x * 0.3 >= 0,
        lambda x: F.cross_entropy(x * 0.3, x.argmax(1)),
    ]
    assert_cases_match_cpu([(f, x) for f in functions])


def test_attention_with_huge_scores_and_its_gradient(compiled):
    query, key, value = torch.randn(3, 1, 2, 7, 12)

    def attend(is_causal):
        return lambda value: sdpa(
            *(x.to(value.device) * 1e4 for x in (query, key)), value, is_causal=is_causal
        )

    assert_cases_match_cpu([(attend(False), value), (attend(True), value)])


def test_exponentials_of_a_provable_nan(compiled):
    functions = [torch.exp, torch.expm1, torch.sigmoid, torch.cosh, F.softplus, F.silu, F.mish]
    functions += [F.logsigmoid, F.elu, lambda x: x.softmax(0), lambda x: x.logsumexp(0)]
    sources = [lambda x: x * math.nan, lambda x: x + torch.zeros_like(x) / torch.zeros_like(x)]
    x, pairs = torch.randn(5), itertools.product(functions, sources)
    assert_all_match_cpu({i: (lambda x, f=f, g=g: f(g(x)), x) for i, (f, g) in enumerate(pairs)})


def test_reductions_that_a_tree_would_spoil(compiled):
    flat = torch.full((3, 771), 7.5e10)
    cases = {
        "a product that overflows beside a zero": (torch.prod, torch.arange(50.0)),
        "the mean of equal numbers": (lambda x: x - torch.var_mean(x, 1, keepdim=True)[1], flat),
        "their deviation": (lambda x: x.std(1), flat),
    }
    assert_all_match_cpu(cases)


def test_narrow_floats_are_rounded_where_the_cpu_rounds_them(compiled):
    values = torch.tensor([1.3, 447, 464, 465, -1e9, math.inf, math.nan])
    kinds = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
    assert_all_match_cpu({d: (lambda x, d=d: x.to(d).float(), values) for d in kinds})
    assert_cases_match_cpu([(F.mish, torch.linspace(-3, 3, 64).bfloat16())])


def test_a_loop_inside_one_operator_gets_the_workarounds_too(compiled):
    def in_a_loop(a, b):
        return jax.lax.map(lambda pair: pair[0] * pair[0] - pair[1] * pair[1], (a, b))

    x = torch.randn(3, 4096)
    assert not torch_weft.call_jax(in_a_loop, x.to("weft"), x.to("weft")).any()


def test_exported_programs_get_every_workaround():
    def model(matrix, points, ramp, scores):
        return column_sums(matrix, points), shifted_down(ramp), (scores * 0.3).softmax(-1)

    ramp = torch.arange(128).view(8, 16)
    inputs = torch.randn(3, 3), torch.randn(40_000, 3), ramp, torch.randn(6, 9) * 1e11
    results = torch_weft.export(model, *inputs)(*(x.numpy() for x in inputs))
    assert_same([torch.from_numpy(x) for x in results], model(*inputs))


def test_every_workaround_serves_a_version_that_the_package_supports():
    """When this fails, delete the pass."""
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    [oldest] = re.findall(r"\bjax>=([\d.]+)", " ".join(dependencies))
    for each in CPU.primitive_passes:
        assert not each.fault or tuple(map(int, oldest.split("."))) < each.fault.fixed, each


on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the faults were seen there")


@on_x86
@pytest.mark.parametrize(
    ("workaround", "program", "inputs"),
    [
        (stored_updates, shifted_down, [torch.arange(128).view(8, 16)]),
        (exponentials_of_nan, exponential_of_nan, [torch.ones(5)]),
    ],
    ids=["stored_updates", "exponentials_of_nan"],
)
def test_a_workaround_runs_exactly_where_xla_is_wrong(workaround, program, inputs):
    """When this fails, correct the versions of the pass's `XlaFault`."""
    graph, scalars = recorded(program, *(x.shape for x in inputs), dtype=inputs[0].dtype)
    bare = dataclasses.replace(CPU.target(), primitive_passes=())
    by_shape = {x.shape: x.numpy() for x in inputs}
    arrays = [by_shape[graph.layout(slot).shape] for slot in graph.input_slots()]
    with jax.enable_x64(True):
        result, _ = pipeline.compile(graph, scalars, bare).executable(*arrays)
    is_wrong = not np.allclose(result, program(*inputs), equal_nan=True)
    assert is_wrong == (workaround in CPU.target().primitive_passes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.bool])
def test_a_write_to_a_slice_in_a_small_loop(compiled, dtype):
    def spread(x):
        def turn(i, x):
            return jax.lax.dynamic_update_slice(x, x[:2][::-1], (i,))

        return jax.lax.fori_loop(0, 3, turn, x)

    result = torch_weft.call_jax(spread, torch.arange(4).to("weft", dtype))
    assert_same(result, torch.tensor([1, 0, 0, 1]).to(dtype))


def test_barriers_are_widened_exactly_where_xla_fails():
    def squares(x, turns):
        return jax.lax.fori_loop(0, turns, lambda _, x: jax.lax.optimization_barrier(x * x) + x, x)

    lowered = jax.jit(squares).lower(jax.device_put(np.ones(4), jax.devices("cpu")[0]), 3)
    is_widened = wide_barriers in CPU.target().primitive_passes
    with pytest.raises(RuntimeError, match="opt-barrier") if is_widened else nullcontext():
        lowered.compile(dict(CPU.target().xla_options))


@on_x86
def test_ranks_are_lowered_exactly_where_xla_crashes():
    source = f"""
        import resource, jax, numpy
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        rank_eight = (10, 4, 6, 1, 1, 1, 1, 1), (10, 4, 6, 9, 9, 9, 9, 9), 2
        for a, b, axis in [({RANK_SEVEN}, {RANK_SEVEN}, 3), rank_eight]:
            operands = [numpy.ones(shape, "float32") for shape in (a, b)]
            jax.jit(lambda a, b: (a * b).sum(axis))(*operands).block_until_ready()
    """
    try:
        crashes = run_python(source, timeout=60, check=False, JAX_PLATFORMS="cpu").returncode < 0
    except subprocess.TimeoutExpired:  # some processors hang instead
        crashes = True
    assert crashes == (low_rank_reductions in CPU.target().primitive_passes)
