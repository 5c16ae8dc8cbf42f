"""Draws a chain from a seed, running each step on the CPU to learn what it gives."""

import math
from random import Random

import torch

from tests.chains import operators
from tests.chains.chain import GLOBALS, Chain, Input, Step, renamed, variables_in
from tests.chains.rounding import Undefined, run_if_defined
from tests.chains.tensors import DTYPES, MAX_ELEMENTS, MAX_RANK, draw_values, weighted
from tests.chains.themes import THEMES

MIN_STEPS, MAX_STEPS = 2, 12
_MAX_PRODUCTS = 8_000_000
_LENGTHS = {2: 5, 3: 6, 4: 6, 5: 4, 6: 3, 7: 2, 8: 1, 9: 1, 10: 0.5, 11: 0.5, 12: 0.5}
REFUSALS = (RuntimeError, IndexError, ValueError, TypeError, OverflowError, AssertionError)


class Draft:
    """A chain under way. The families in `operators` draw their arguments from it."""

    def __init__(self, random, theme):
        self.random, self.theme = random, theme
        self.inputs, self.steps, self.values = [], [], {"device": "cpu"}
        dtype = weighted(random, theme.dtypes)
        self.is_trained = dtype.is_floating_point and self.chance(theme.backward)
        self.x = self.input(theme.shapes.shape(random), dtype)

    @property
    def shape(self):
        return tuple(self.values[self.x].shape)

    @property
    def numel(self):
        return math.prod(self.shape)

    @property
    def dtype(self):
        return self.values[self.x].dtype

    @property
    def is_float(self):
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def next_name(self):
        return f"v{len(self.steps)}"

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return self.random.choice(choices)

    def dim(self):
        return -self.random.randint(1, max(1, len(self.shape)))

    def divisor(self, size):
        return self.pick(*(n for n in (1, 2, 2, 3, 4, 5, 8, 16, 32, size) if size % n == 0))

    def axis(self):
        return self.theme.shapes.axis(self.random)

    def free_size(self, others, terms):
        """The length of a new axis, beside `others` elements that each add up `terms` products."""
        large = self.theme.shapes.size(self.random)
        room = min(MAX_ELEMENTS // max(others, terms), _MAX_PRODUCTS // (others * terms))
        sizes = [self.axis(), self.axis(), large, -(-large // others)]
        return self.pick(*[size for size in sizes if size <= room] or [1])

    def fill(self, *templates):
        return self.pick(*templates).format_map(self)

    def __getitem__(self, field):
        match field:
            case "x":
                return self.x
            case "dim":
                return self.dim()
            case "dims":
                dims = sorted({self.dim() for _ in range(self.pick(1, 1, 1, 2, 3))})
                return f"{dims}{', keepdim=True' * self.chance(0.4)}"
            case "count":
                return self.pick(1, 2, 3, 5)
            case "number" if self.is_float:
                return self.pick(0, 1, -1, 2, 0.5, 0.1, 0.3, -1.7, 3, 1e-3, 1e-8, 1e4)
            case "number":
                return (
                    self.pick(True, False)
                    if self.dtype == torch.bool
                    else self.pick(0, 1, 2, 3, 100)
                )
            case "mask":
                return self.input(self.shape[self.pick(0, 0, -1, -2) :], torch.bool)
            case "like":
                return self._operand(self.shape)
            case "operand":
                return self._operand(self._broadcastable() if self.chance(0.4) else self.shape)
        raise KeyError(field)

    def _broadcastable(self):
        shape = self.shape[self.random.randint(0, len(self.shape)) * self.chance(0.5) :]
        return tuple(1 if self.chance(0.35) else size for size in shape)

    def _operand(self, shape):
        earlier = [
            name
            for name, value in self.values.items()
            if name != "device" and value.shape == shape and value.dtype == self.dtype
        ]
        kind = weighted(
            self.random, {"input": 9, "earlier": 4, "constant": 2, "twin": 3, "statistic": 2}
        )
        if kind == "earlier" and earlier:
            return self.pick(*earlier)
        if kind == "constant":
            return operators.constant(self, shape)
        if kind == "twin" and len(self.steps) <= 4:
            return self._twin()
        if kind == "statistic" and shape != self.shape:
            return f"{self.x}.{self.pick('amax', 'mean', 'sum')}({self.dim()}, keepdim=True)"
        return self.input(shape, weighted(self.random, DTYPES) if self.chance(0.06) else None)

    def _twin(self):
        """All the steps so far once more, on copies of the inputs or on others like them."""
        names, shift, x = {}, self.pick(0, 0, 2), self.x
        for old in list(self.inputs):
            names[old.name] = self._add(
                old._replace(name=f"x{len(self.inputs)}", seed=old.seed + shift)
            )
        for step in list(self.steps):
            names[step.name] = self.next_name
            self._run(step.edited(lambda code: renamed(code, names)))
        return names[x]

    def input(self, shape, dtype=None, values=None, leaf=True):
        dtype = dtype or self.dtype
        if math.prod(shape) > 2 * MAX_ELEMENTS:
            raise ValueError("too large")
        # An odd value in every operand would leave few chains with an ordinary result.
        is_plain = self.inputs and dtype.is_floating_point and self.chance(0.5)
        values = values or ("R" if is_plain else draw_values(self.random, dtype))
        is_leaf = leaf and self.is_trained and dtype.is_floating_point
        is_leaf = is_leaf and (not self.inputs or self.chance(0.5))
        name, seed = f"x{len(self.inputs)}", self.random.randrange(1000)
        return self._add(Input(name, tuple(shape), dtype, values, seed, is_leaf))

    def indices(self, shape, size):
        return self.input(shape, torch.int64, f"{self.pick('R.abs() * 1e6', 'I')} % {size}")

    def matrix(self, rows, columns):
        if self.chance(0.08):
            return f"{operators.constant(self, (rows, columns))}.expand({rows}, {columns})"
        return (
            f"{self.input((columns, rows))}.T" if self.chance(0.3) else self.input((rows, columns))
        )

    def _add(self, new):
        self.inputs.append(new)
        self.values[new.name] = new.tensor()
        return new.name

    def _run(self, step):
        exec(step.source, GLOBALS, self.values)
        self.steps.append(step)

    def try_step(self, family, limit):
        before = list(self.inputs), list(self.steps), dict(self.values)
        try:
            if self._take(operators.FAMILIES[family]) and len(self.steps) <= limit:
                self.x = self.steps[-1].name
                return
        except REFUSALS:
            pass
        self.inputs, self.steps, self.values = before

    def _take(self, family):
        name, code = self.next_name, family(self)
        if code is None:
            return False
        expression, write = (code, "") if isinstance(code, str) else code
        # A twin may have taken the name since.
        self._run(Step(self.next_name, expression, renamed(write, {name: self.next_name})))
        value = self.values[self.steps[-1].name].detach()
        if not 0 < value.numel() <= MAX_ELEMENTS or value.dim() > MAX_RANK:
            return False
        if value.dtype == torch.complex32 or (value.numel() == 1 < self.numel and self.chance(0.5)):
            return False
        # NaN spreads, and would hide whatever comes after it.
        return _is_finite(value) or not _is_finite(self.values[self.x]) or self.chance(0.1)

    def copy_out(self):
        """A view is no part of a program until an operator reads it."""
        last = self.steps[-1]
        if self.values[self.x]._is_view() and not last.write:
            self.steps[-1] = last._replace(expression=f"({last.expression}).clone()")

    def finish(self):
        if self.chance(0.8):
            self.copy_out()
        outputs, cotangent = [self.x], ""
        if self.chance(0.15):
            outputs.insert(0, self.pick(*self.steps[:-1]).name)
        outputs += [x.name for x in self.inputs if self.values[x.name]._version]
        if self.values[self.x].requires_grad:
            is_plain_sum = self.chance(0.3)
            cotangent = (
                f"torch.ones_like({self.x})" if is_plain_sum else self.input(self.shape, leaf=False)
            )
            if self.chance(0.3):
                outputs.remove(self.x)
        used = variables_in(" ".join([cotangent, *(step.source for step in self.steps)]))
        inputs = [
            x if cotangent else x._replace(needs_gradient=False)
            for x in self.inputs
            if x.name in used
        ]
        return Chain(
            tuple(inputs), tuple(self.steps), tuple(n for n in outputs if n in used), cotangent
        )


def _is_finite(tensor):
    return not (tensor.is_floating_point() or tensor.is_complex()) or bool(tensor.isfinite().all())


def generate(seed):
    random = Random(seed)
    [theme] = random.choices(THEMES, [theme.share for theme in THEMES])
    length = weighted(random, _LENGTHS)
    while True:
        draft = Draft(random, theme)
        for _ in range(8 * length):
            # Results are often stored in another arrangement than they were computed in.
            is_rearranged = len(draft.steps) == length - 1 > 1 and random.random() < 0.25
            family = draft.pick("reshape", "reshape", "view")
            draft.try_step(family if is_rearranged else weighted(random, theme.families), length)
            if len(draft.steps) == length:
                chain = draft.finish()
                try:
                    run_if_defined(chain)  # autograd may yet refuse a write
                except (*REFUSALS, Undefined):
                    break
                return chain
