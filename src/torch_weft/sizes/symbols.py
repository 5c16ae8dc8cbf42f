"""Sizes that vary, the bounds that they are rounded up to, and the axes that they make up."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

_LEAST_BOUND, _LAST_DOUBLING = 8, 32


def round_up(size: int) -> int:
    """To 8, 16, 32, 48, 64, 96, 128, 192... The trail's hash has the same steps."""
    power = max(_LEAST_BOUND, 1 << (size - 1).bit_length())
    return power // 4 * 3 if _LAST_DOUBLING < size <= power // 4 * 3 else power


@dataclass(frozen=True)
class Size:
    """A whole number times some symbols. A size that never varies is a plain `int`."""

    coefficient: int
    symbols: tuple[int, ...]  # in order, and each as often as it is a factor

    def __mul__(self, other: "Dim") -> "Dim":
        coefficient, symbols = _parts(other)
        return _size(self.coefficient * coefficient, (*self.symbols, *symbols))

    __rmul__ = __mul__


Dim = int | Size
# The factors of one dimension, outermost first, each padded at its end. A batch of 8 sequences as
# the rows of a matrix is (8, length). With one factor an axis is *packed*: no gap is within it.
Axis = tuple[Dim, ...]


def _parts(dim: Dim) -> tuple[int, tuple[int, ...]]:
    return (dim.coefficient, dim.symbols) if isinstance(dim, Size) else (dim, ())


def _size(coefficient: int, symbols: Iterable[int]) -> Dim:
    symbols = tuple(sorted(symbols))
    return Size(coefficient, symbols) if symbols and coefficient else coefficient


def symbols_of(dim: Dim) -> tuple[int, ...]:
    return _parts(dim)[1]


def coefficient_of(dim: Dim) -> int:
    return _parts(dim)[0]


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def quotient(whole: Dim, part: Dim) -> Dim | None:
    """None unless it divides, whatever the symbols are."""
    rest = collections.Counter(symbols_of(whole))
    rest.subtract(symbols_of(part))
    if (
        not part
        or coefficient_of(whole) % coefficient_of(part)
        or min(rest.values(), default=0) < 0
    ):
        return None
    return _size(coefficient_of(whole) // coefficient_of(part), rest.elements())


def evaluate(dim: Dim, values: Sequence[int] | Mapping[int, int]) -> int:
    return coefficient_of(dim) * math.prod([values[symbol] for symbol in symbols_of(dim)])


def axis_of(factors: Iterable[Dim]) -> Axis:
    """A fixed factor leaves no gap, and so joins the one before it."""
    axis: list[Dim] = []
    for factor in factors:
        if axis and (isinstance(factor, int) or axis == [1]):
            axis[-1] *= factor
        else:
            axis.append(factor)
    return (0,) if 0 in axis else tuple(axis) or (1,)


def divided_up(factors: Axis, dims: Sequence[Dim]) -> list[Axis] | None:
    """The factors of each of `dims`, where a reshape to those moves no element. Else None."""
    waiting, axes = [factor for factor in factors[::-1] if factor != 1], []
    for dim in dims:
        taken: list[Dim] = []
        while dim != 1:
            if not waiting:
                return None
            factor = waiting.pop()
            if (rest := quotient(dim, factor)) is None:
                # Only a fixed part can be taken off the inside of a factor without leaving gaps.
                shared = math.gcd(coefficient_of(factor), coefficient_of(dim))
                waiting.append(coefficient_of(factor) // shared)
                factor = _size(shared, symbols_of(factor))
                if factor == 1 or (rest := quotient(dim, factor)) is None:
                    return None
            taken.append(factor)
            dim = rest
        axes.append(axis_of(taken))
    return None if waiting else axes
