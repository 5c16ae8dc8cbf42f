"""A chain is Python source, so what is run, what is shrunk and what is printed are one thing."""

import dataclasses
import functools
import re
import textwrap
from typing import NamedTuple

import torch

_PRELUDE = """\
import torch
import torch.nn.functional as F
from torch import inf, nan


def randn(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).double()


def ramp(shape):
    return torch.arange(torch.Size(shape).numel()).double().reshape(shape)
"""
_COMPARISON = """\
with torch_weft.configure({options}):
    arguments = inputs("weft")
    torch_weft.synchronize()
    results = torch_weft.to_host(chain("weft", *arguments))
for got, wanted in zip(results, chain("cpu", *inputs("cpu"))):
    torch.testing.assert_close(got, wanted.detach(), equal_nan=True{tolerance})
"""
_VARIABLE = re.compile(r"\b[xv]\d+\b")
GLOBALS = {}
exec(_PRELUDE, GLOBALS)


def variables_in(code):
    return _VARIABLE.findall(code)


def renamed(code, names):
    return _VARIABLE.sub(lambda match: names.get(match[0], match[0]), code)


class Input(NamedTuple):
    name: str
    shape: tuple
    dtype: torch.dtype
    values: str  # an expression, in which R is normal noise and I counts the elements
    seed: int
    needs_gradient: bool = False

    def _drawn(self, seed):
        code = re.sub(r"\bR\b", f"randn({self.shape}, {seed})", self.values)
        return re.sub(r"\bI\b", f"ramp({self.shape})", code)

    @property
    def source(self):
        code = self._drawn(self.seed)
        if self.dtype.is_complex:
            code = f"torch.complex({code}, {self._drawn(self.seed + 1)})"
        elif self.values not in ("R", "I"):
            code = f"({code})"
        is_integer = not (self.dtype.is_floating_point or self.dtype.is_complex)
        return f"{code}{'.long()' * is_integer}.to({self.dtype})"

    def tensor(self, device="cpu", dtype=None):
        tensor = _evaluate(self.source).to(device, dtype, copy=True)
        return tensor.requires_grad_(self.needs_gradient)


@functools.lru_cache(256)
def _evaluate(source):
    return eval(source, GLOBALS)


class Step(NamedTuple):
    name: str
    expression: str
    write: str = ""  # a statement that follows, and changes the value in place

    @property
    def source(self):
        return f"{self.name} = {self.expression}\n{self.write}".strip()

    def edited(self, edit):
        return Step(*map(edit, self))


@dataclasses.dataclass(frozen=True)
class Chain:
    inputs: tuple
    steps: tuple
    outputs: tuple  # names; every other value is dead, and XLA is free to fuse it away
    cotangent: str = ""  # the gradient of the last step's value, if there is a backward pass

    @property
    def source(self):
        lines, results = [step.source for step in self.steps], list(self.outputs)
        if self.cotangent:
            leaves = ", ".join(x.name for x in self.inputs if x.needs_gradient)
            arguments = f"{self.steps[-1].name}, [{leaves}], {self.cotangent}"
            lines.append(f"gradients = torch.autograd.grad({arguments}, materialize_grads=True)")
            results.append("*gradients")
        body = "\n".join([*lines, f"return [{', '.join(results)}]"])
        parameters = ", ".join(["device", *(x.name for x in self.inputs)])
        return f"def chain({parameters}):\n{textwrap.indent(body, '    ')}\n"

    @property
    def result_names(self):
        leaves = [x.name for x in self.inputs if x.needs_gradient and self.cotangent]
        return [*self.outputs, *(f"the gradient of {name}" for name in leaves)]

    def arguments(self, device="cpu"):
        return [x.tensor(device) for x in self.inputs]

    def run(self, device="cpu", arguments=None):
        arguments = self.arguments(device) if arguments is None else arguments
        return [result.detach() for result in _function(self.source)(device, *arguments)]

    def run_in_float64(self):
        source = re.sub(r"torch\.b?float(16|32)", "torch.float64", self.source)
        function = _function(source.replace("complex64", "complex128"))
        arguments = [x.tensor(dtype=widest(x.dtype)) for x in self.inputs]
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            return [result.detach() for result in function("cpu", *arguments)]
        finally:
            torch.set_default_dtype(default)

    def reproducer(self, options, tolerance=None):
        """A script that needs nothing but torch and torch_weft."""
        inputs = "".join(
            f"        {x.source}.to(device){'.requires_grad_()' * x.needs_gradient},\n"
            for x in self.inputs
        )
        comparison = _COMPARISON.format(
            options=", ".join(f"{name}={value!r}" for name, value in options.items()),
            tolerance="" if tolerance is None else f", rtol=0, atol={tolerance:.3g}",
        )
        parts = [
            _PRELUDE.replace("nan\n", "nan\n\nimport torch_weft\n"),
            f"def inputs(device):\n    return [\n{inputs}    ]\n",
            self.source,
            comparison,
        ]
        return "\n\n".join(parts)


def widest(dtype):
    return (
        torch.complex128
        if dtype.is_complex
        else torch.float64
        if dtype.is_floating_point
        else dtype
    )


@functools.lru_cache(256)
def _function(source):
    names = {}
    exec(source, GLOBALS, names)
    return names["chain"]
