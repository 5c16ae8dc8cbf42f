"""How the device runs each ATen operator, and which rules a piece of work reaches."""

import contextlib
import functools
from unittest import mock

import torch

from torch_weft.compiler.rules import schemas
from torch_weft.compiler.rules.table import COMPOSITES, RULES, Rule
from torch_weft.dispatch import composites, memory
from torch_weft.internals.torch_names import DECOMPOSITIONS, has_kernel, overloads


@functools.cache
def aten_operators():
    """Name -> overloads, for all that the dispatcher knows."""
    qualified = torch._C._dispatch_get_all_op_names()
    names = {name[6:].partition(".")[0] for name in qualified if name.startswith("aten::")}
    return {name: list(overloads(getattr(torch.ops.aten, name))) for name in sorted(names)}


def implementation(op):
    """A word of the table in operators.md. None if no dense CPU tensor can call `op`."""
    if op in RULES or op in COMPOSITES:
        return "rule" if op in RULES else "composite"
    if op in _derived_forms():
        return implementation(_derived_forms()[op])
    if has_kernel(op, "PrivateUse1"):
        is_decomposed = op in DECOMPOSITIONS and op not in memory.KERNELS
        return "decomposition" if is_decomposed else "device"
    if has_kernel(op, "CompositeImplicitAutograd") or has_kernel(op, "CompositeExplicitAutograd"):
        return "generic"
    if has_kernel(op, "CPU"):
        return "fallback"
    return "generic" if has_kernel(op, "CompositeExplicitAutogradNonFunctional") else None


@functools.cache
def _derived_forms():
    return {
        form: op
        for forms in aten_operators().values()
        for op in forms
        if schemas.is_functional(op) and has_kernel(op, "PrivateUse1")
        for form in (*schemas.in_place_forms(op), *schemas.out_forms(op))
        if has_kernel(form, "PrivateUse1")
    }


@functools.cache
def rule_names():
    """Function -> name, for every rule and composite. The name is that of its first operator."""
    functions = {op: rule.lower for op, rule in RULES.items()}
    only_composite = {op: function for op, function in COMPOSITES.items() if op not in RULES}
    names = {}
    for op, function in sorted((functions | only_composite).items(), key=lambda x: str(x[0])):
        if op.namespace == "aten":  # the others have no CPU kernel to be compared with
            names.setdefault(function, str(op).removeprefix("aten.").removesuffix(".default"))
    return names


@contextlib.contextmanager
def noting_rules():
    """Yields a set that collects the names of the rules lowered and the composites called."""
    reached, apply, cpu_layouts = set(), Rule.apply, composites._cpu_layouts

    def note(function):
        if function in rule_names():
            reached.add(rule_names()[function])

    def lowering(rule, *args):
        note(rule.lower)
        return apply(rule, *args)

    def calling(op, *args):
        if op in COMPOSITES and op not in RULES:
            note(COMPOSITES[op])
        return cpu_layouts(op, *args)

    with (
        mock.patch.object(Rule, "apply", lowering),
        mock.patch.object(composites, "_cpu_layouts", calling),
    ):
        yield reached
