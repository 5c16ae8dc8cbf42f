"""Elementwise operators whose operands the compiler knows, or can reason about."""

import itertools
import math

import pytest
import torch

from tests.ops.batches import assert_all_match_cpu

NAN, INF = math.nan, math.inf


def late_constant(x, value):
    """Only the code generator sees that this is constant, and it has its own folding rules."""
    return torch.where(((x != 0).int() >> 20 << 20).bool(), x, torch.full_like(x, value))


def xor_constant(x, value):
    return torch.where((x != 0) ^ (x != 0), x, torch.full_like(x, value))


MAKERS = (torch.full_like, xor_constant, late_constant)


def test_angles_of_a_constant_origin(compiled):
    def angles(x):
        zeros = itertools.product(MAKERS, (0.0, -0.0), (0.0, -0.0))
        found = [torch.atan2(make(x, a), make(x, b)) for make, a, b in zeros]
        return found, [angle.signbit() for angle in found[::2]]

    x = torch.randn(3)
    assert_all_match_cpu({"atan2": (angles, x), "narrow": (angles, x.bfloat16())})


def test_complex_functions_at_constant_poles(compiled):
    poles = {"angle": 0, "log": 0, "log2": 0, "log10": 0, "log1p": -1, "atanh": -1, "atan": 1j}
    poles |= {"sqrt": 0, "acos": 1, "asin": 1, "acosh": 1, "sgn": 0}

    def at_pole(name):
        return lambda z: [getattr(torch, name)(make(z, poles[name])) for make in MAKERS]

    z = torch.randn(3, dtype=torch.complex64)
    assert_all_match_cpu({name: (at_pole(name), z) for name in poles})


@pytest.mark.parametrize("value", [0.0, 1.0, INF, NAN])
def test_binary_operators_with_one_constant(compiled, value):
    names = "atan2 div floor_divide fmax fmod hypot logaddexp logaddexp2 maximum mul pow xlogy"

    def both_ways(function):
        return lambda x: [function(*pair) for pair in itertools.permutations(operands(x))]

    def operands(x):
        return x, torch.full_like(x, value)

    x = torch.tensor([0, 1, -1, 2.5, -3, INF, -INF, NAN])
    assert_all_match_cpu({name: (both_ways(getattr(torch, name)), x) for name in names.split()})


def test_complex_arithmetic_is_not_rearranged(compiled):
    z = torch.tensor([1, 1 + 4j, -2, -1 - 5j, 0])
    cases = {
        "small term": (lambda z: (1 - z) + 1e-8, z),
        "large term": (lambda z: (z + 1e8) - 1e8, z),
        "factors": (lambda z: z * 1e-30 * 1e-30 * 1e30 * 1e30, z),
        "large factors": (lambda z: z * 1e-30 * 1e30 * 1e30, z),
        "by zero": (lambda z: z / 0, z),
        "logarithm": (lambda z: z.exp().log(), z),
        "root": (lambda z: (z * z).sqrt(), z[1::2]),
    }
    assert_all_match_cpu(cases, rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_the_lowest_integer(compiled, dtype):
    info = torch.iinfo(dtype)
    x = torch.tensor([info.min, info.max, math.isqrt(info.max) + 1, -6, 0, 64], dtype=dtype)
    cases = {
        "abs": (lambda x: (x.abs() < 0, x.abs().double(), x.abs() // 4, x.abs().abs()), x),
        "squares": (lambda x: (x * x < 0, (x * x).abs(), x.square() >= 0, x**7 < 0), x),
        "gcd": (lambda x: x[:, None].gcd(x), x),
        "lcm": (lambda x: x[:, None].lcm(x[3:]), x),
    }
    assert_all_match_cpu(cases)
