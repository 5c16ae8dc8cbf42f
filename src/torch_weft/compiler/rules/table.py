"""The table of operators. docs/internals/adding-operators.md shows how to add one.

A *rule* is a function from JAX arrays to JAX arrays, and its operator is one node on the tape.
A *composite* is a function on weft tensors that calls other operators.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from torch_weft.compiler.rules import schemas
from torch_weft.compiler.rules.axes import Axes
from torch_weft.compiler.rules.dtypes import Array, ArrayType, Number, numpy_dtype
from torch_weft.internals.torch_names import OpOverload, OpOverloadPacket, has_kernel, overloads
from torch_weft.types import Args, Kernel, Kwargs

aten = torch.ops.aten
F = TypeVar("F", bound=Kernel)

# These say where a result lives, which is already in the recorded layout.
_PLACEMENT = frozenset({"layout", "device", "pin_memory", "memory_format", "non_blocking"})
# An argument's name in `varying` for "every number that the operator takes".
ALL = "*"


@dataclass(frozen=True)
class Rule:
    """
    lower        Takes the schema's arguments, defaults filled in. If it names them, it also gets
                 `out` (the shape and dtype of the result, or a list of them) and `stream`.
                 It returns the results, then the new values of the arguments that it mutates.
    varying      The scalar arguments that may become inputs: `lower` must not branch on them, and
                 they must not decide a shape. Numbers given for tensors always may.
    can_fail     `lower` may call `require`.
    mutates      The arguments that the operator writes to, if its schema does not say so.
    overwrites   The old contents of `self` do not matter.
    is_pointwise Each result depends on the operands at its own place. By default, PyTorch's tag.
    is_random    `lower` gets `stream`, a position in the random stream.
    is_wide      `lower` needs 64-bit types, even on a device that emulates them.
    torch_kernel A random operator in PyTorch's terms, drawing the same numbers as `lower`.
    infer        Replaces PyTorch's meta kernel, on meta tensors.
    axes         What a padded axis means to it. See `axes.py`; a pointwise rule needs none.
    probe        False if the CPU kernel must not be tried on made-up data to learn its layouts.
    """

    lower: Kernel
    varying: tuple[str, ...] = ()
    can_fail: bool = False
    mutates: tuple[str, ...] = ()
    overwrites: bool = False
    is_pointwise: bool = False
    is_random: bool = False
    is_wide: bool = False
    torch_kernel: Kernel | None = None
    infer: Kernel | None = None
    axes: Axes | None = None
    probe: bool = True

    def apply(
        self,
        op: OpOverload,
        args: Args,
        kwargs: Kwargs,
        result_types: Sequence[ArrayType | None],
        stream: Number,
    ) -> Sequence[Array]:
        positional, keywords = [], {}
        for name, value in schemas.with_defaults(op, args, kwargs).items():
            value = numpy_dtype(value) if isinstance(value, torch.dtype) else value
            if name not in schemas.keyword_only(op):
                if name not in _PLACEMENT and name != "generator":
                    positional.append(value)
            elif name in self._parameters or name not in (*_PLACEMENT, "dtype", "generator"):
                keywords[name] = value
        if "out" in self._parameters:
            keywords["out"] = result_types[0] if len(result_types) == 1 else result_types
        if self.is_random:
            keywords["stream"] = stream
        results = self.lower(*positional, **keywords)
        if results is None:
            return ()
        return results if isinstance(results, tuple | list) else (results,)

    @functools.cached_property
    def _parameters(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.lower, follow_wrapped=False).parameters)


RULES: dict[OpOverload, Rule] = {}
COMPOSITES: dict[OpOverload, Kernel] = {}
UNPROBED: set[OpOverload] = set()
# An in-place form with no rule of its own -> the operator whose rule it shares.
_FUNCTIONAL_FORMS: dict[OpOverload, OpOverload] = {}


def rule(*ops: OpOverload | OpOverloadPacket, **properties: Any) -> Callable[[F], F]:
    """Register a `Rule`. A packet stands for its functional overloads."""

    def register(lower: F) -> F:
        for op in _expand(ops):
            tagged: dict[str, Any] = {"is_pointwise": torch.Tag.pointwise in op.tags}
            _register(RULES, op, Rule(lower, **tagged | properties))
            if not RULES[op].probe:
                _never_probe(op)
            _FUNCTIONAL_FORMS.update(dict.fromkeys(schemas.in_place_forms(op), op))
        return lower

    return register


def composite(*ops: OpOverload | OpOverloadPacket, probe: bool = True) -> Callable[[F], F]:
    """Register a function that takes the schema's arguments, with the defaults filled in.

    Its operator may also have a rule: that takes over when the function returns NotImplemented.
    `probe` is as for a `Rule`.
    """

    def register(function: F) -> F:
        for op in _expand(ops):
            _register(COMPOSITES, op, function)
            if not probe:
                _never_probe(op)
        return function

    return register


def rule_for(op: OpOverload) -> Rule:
    return RULES.get(op) or RULES[_FUNCTIONAL_FORMS[op]]


def find_rule(op: OpOverload) -> Rule | None:
    return RULES.get(_FUNCTIONAL_FORMS.get(op, op)) if op not in RULES else RULES[op]


def _never_probe(op: OpOverload) -> None:
    UNPROBED.update((op, *schemas.in_place_forms(op), *schemas.out_forms(op)))


def _register(table: dict[OpOverload, Any], op: OpOverload, entry: Rule | Kernel) -> None:
    if op in table:
        raise RuntimeError(f"{op} is registered twice")
    table[op] = entry


def _expand(ops: Sequence[OpOverload | OpOverloadPacket]) -> Iterator[OpOverload]:
    for op in ops:
        if isinstance(op, OpOverload):
            yield op
            continue
        # Autograd differentiates through an implicit composite, so it must stay as it is.
        found = [
            overload
            for overload in overloads(op)
            if schemas.is_functional(overload)
            and not has_kernel(overload, "CompositeImplicitAutograd")
        ]
        assert found, f"{op} has no overload that reaches a device"
        yield from found
