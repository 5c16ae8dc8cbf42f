"""The distributions of shapes, dtypes and values."""

import math
from typing import NamedTuple

import torch

MAX_RANK, MAX_ELEMENTS = 8, 300_000
# XLA changes its code at vector widths, and at the sizes where it splits work or calls a library.
_SIZES = {4: 2, 16: 2, 32: 3, 128: 3, 1024: 2, 4096: 4, 16384: 1, 32768: 4, 65536: 2}
_AXES = {1: 8, 2: 8, 3: 8, 4: 5, 5: 3, 7: 2, 8: 5, 9: 1, 16: 3, 17: 1, 31: 1, 32: 2, 33: 1, 64: 2}
_RANKS = {0: 1, 1: 8, 2: 32, 3: 15, 4: 12, 5: 5, 6: 5, 7: 12, 8: 10}
DTYPES = {
    torch.float32: 46,
    torch.float64: 8,
    torch.bfloat16: 8,
    torch.float16: 6,
    torch.complex64: 2,
    torch.complex128: 1,
    torch.int64: 8,
    torch.int32: 5,
    torch.int16: 2,
    torch.int8: 2,
    torch.uint8: 3,
    torch.bool: 6,
}
# The CPU has few kernels for these, so chains only pass through them.
STORAGE_DTYPES = (torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2)
_FLOATS = {
    "R": 36,
    "R.abs() + 0.5": 6,
    "R.relu()": 4,
    "(R * 2).round()": 5,  # many are equal
    "R.sign() * 0.3": 2,
    "I": 2,
    "R * 30": 4,
    "R * {huge}": 12,
    "R * {tiny}": 5,
    "(R * {spread}).exp() * (R * 99).sin()": 3,
    "R + {offset}": 4,
    "R * 0 + {flat}": 7,
    "R.where(R < 1.5, {special})": 3,
}
_INTEGERS = {
    "R * 4": 8,
    "R * 100": 4,
    "I": 4,
    "R.abs() * 3 + 1": 2,
    "R * 1e9": 1,
    "R * 1e18": 1,
    "R * 0 + 3": 1,
}
_BOOLEANS = {"R > 0": 8, "R > 2": 1, "R > -2": 1, "R > 9": 1, "I % 3": 1}


def weighted(random, weights):
    return random.choices(list(weights), list(weights.values()))[0]


class Shapes(NamedTuple):
    """Each mapping gives weights."""

    sizes: dict = _SIZES
    axes: dict = _AXES
    ranks: dict = _RANKS
    long: float = 0.4  # how often one axis is near a threshold, and not the number of elements

    def size(self, random):
        """At a threshold, just beside it, or some way off."""
        threshold = weighted(random, self.sizes)
        nearby = round(threshold * random.uniform(0.8, 1.5))
        return random.choice([threshold - 1, threshold, threshold + 1, nearby, nearby, nearby])

    def axis(self, random):
        return weighted(random, self.axes)

    def shape(self, random):
        rank, elements = weighted(random, self.ranks), self.size(random)
        if rank == 0:
            return ()
        is_long = rank <= 3 and random.random() < self.long
        is_even = not is_long and random.random() < rank / 10
        room = MAX_ELEMENTS // elements if is_long else elements
        shape = []
        for _ in range(rank - 1):
            size = self.axis(random)
            if is_even and size > 1:
                size = round(elements ** (1 / rank) * random.uniform(0.7, 1.5))
            shape.append(size if math.prod(shape) * size <= room else 1)
        rest = random.choice([math.floor, math.ceil])(elements / math.prod(shape))
        shape.append(elements if is_long else rest)
        random.shuffle(shape)
        if is_long and random.random() < 0.7:  # as a batch is
            shape.sort(key=lambda size: size != elements)
        return tuple(shape)


def draw_values(random, dtype):
    if dtype == torch.bool:
        return weighted(random, _BOOLEANS)
    if not (dtype.is_floating_point or dtype.is_complex):
        return weighted(random, _INTEGERS)
    reach = math.log10(torch.finfo(dtype).max)
    return weighted(random, _FLOATS).format(
        huge=f"1e{round(reach * random.uniform(0.1, 0.6))}",
        tiny=f"1e-{round(reach * random.uniform(0.1, 1.0))}",
        spread=round(min(reach, 40) / 8, 1),
        offset=random.choice([10, 1000, 30000]),
        flat=random.choice([0, 1, -1, 0.1, 7.3, -1234.567, 54321.9]),
        special=random.choice(["nan", "inf", "-inf"]),
    )
