"""The suites: which cases, how many of each entry's, and how the device is set up."""

import dataclasses
import functools
from collections.abc import Callable

import torch

from tests.conformance import cases


@dataclasses.dataclass(frozen=True)
class Suite:
    about: str
    cases: Callable
    samples: int | None  # the most that are taken from one entry
    target: int = 98  # percent of the entries
    target_without_fallback: int = 0
    database: str = "operators"
    options: dict = dataclasses.field(default_factory=lambda: {"mode": "compiled"})
    as_if_large: bool = False
    rehearse: bool = False  # run once beforehand: "auto" only records calls that it has met

    def __str__(self):
        return self.about + ", by the path of large tensors" * self.as_if_large


def _forward(dtype, samples=4, **more):
    return Suite(
        f"forward, in {str(dtype).removeprefix('torch.')}",
        functools.partial(cases.forward, dtype=dtype),
        samples,
        **more,
    )


_AUTO = {"mode": "auto"}
SUITES = {
    "float32": _forward(torch.float32, 24, target=99, target_without_fallback=95),
    "float64": _forward(torch.float64),
    "bfloat16": _forward(torch.bfloat16),
    "int64": _forward(torch.int64),
    "bool": _forward(torch.bool),
    "complex64": _forward(torch.complex64),
    "gradients": Suite("backward, in float64", cases.gradients, 4),
    "in-place": Suite("in-place forms", cases.in_place, 4),
    "out": Suite("`out=` forms", cases.out, 3),
    "non-contiguous": Suite("inputs with gaps", cases.non_contiguous, 3),
    "errors": Suite("the same exception type", cases.errors, None, target=95),
    "modules": Suite("`module_db`, forward and backward", cases.modules, 4, database="modules"),
    "foreach": Suite("`_foreach_*`", cases.foreach, 6, database="foreach"),
    "auto": Suite("new work in the default mode", cases.forward, 24, options=_AUTO),
    "interpreter": Suite("the graph interpreter", cases.forward, 24, options=_AUTO, rehearse=True),
    "xla-interpreter": Suite(
        'interpreter="xla"', cases.forward, 2, options=_AUTO | {"interpreter": "xla"}
    ),
    "meta": _forward(torch.bfloat16, as_if_large=True),
    "meta-gradients": Suite("backward, in float64", cases.gradients, 4, as_if_large=True),
    "meta-errors": Suite("the same exception type", cases.errors, None, 95, as_if_large=True),
}
