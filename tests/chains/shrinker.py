"""Makes a failing chain smaller: fewer steps, then smaller tensors, then plainer values."""

import re
from dataclasses import replace

import torch

from tests.chains.chain import Chain, Input, renamed, variables_in
from tests.chains.worker import Died, layouts_of

_MAX_RUNS = 120


def shrink(chain, fault, worker):
    """The smallest chain found that has a fault like `fault`, and its own fault."""
    seen, runs = {chain}, 0
    layouts = worker.call(layouts_of, chain)
    while True:
        start = chain
        for simplify in (_fewer_results, _fewer_steps, _smaller_tensors, _plainer_values):
            candidates = simplify(chain, layouts)
            while runs < _MAX_RUNS and (candidate := next(candidates, None)):
                candidate = _pruned(candidate)
                if candidate in seen:
                    continue
                seen.add(candidate)
                try:
                    new_layouts = candidate.steps and worker.call(layouts_of, candidate)
                except Died:  # of a bug in the CPU's kernels
                    continue
                if not new_layouts:
                    continue
                runs += 1
                [found] = worker.faults([candidate])
                if found and _is_fatal(found) == _is_fatal(fault):
                    chain, fault, layouts = candidate, found, new_layouts
                    candidates = simplify(chain, layouts)
        if chain is start:
            return chain, fault


def _is_fatal(fault):
    return fault.kind if fault.kind in ("crash", "hang", "error", "unjudged") else False


def _pruned(chain):
    """Without the steps and inputs that nothing needs."""
    needed = {*chain.outputs, *variables_in(chain.cotangent)}
    if chain.cotangent:
        needed.add(chain.steps[-1].name)
    steps = []
    for step in reversed(chain.steps):
        if step.name in needed or step.write:  # a write may reach other values through a view
            steps.insert(0, step)
            needed.update(variables_in(step.source))
    inputs = [x for x in chain.inputs if x.name in needed]
    if not chain.cotangent:
        inputs = [x._replace(needs_gradient=False) for x in inputs]
    return replace(chain, inputs=tuple(inputs), steps=tuple(steps))


def _edited(chain, edit):
    steps = tuple(step.edited(edit) for step in chain.steps)
    outputs = tuple(dict.fromkeys(map(edit, chain.outputs)))
    return replace(chain, steps=steps, outputs=outputs, cotangent=edit(chain.cotangent))


def _with_input(chain, new):
    return replace(chain, inputs=tuple(new if x.name == new.name else x for x in chain.inputs))


def _substituted(chain, step, name):
    rest = replace(chain, steps=tuple(other for other in chain.steps if other is not step))
    return _edited(rest, lambda code: renamed(code, {step.name: name}))


def _fewer_results(chain, layouts):
    for count, step in enumerate(chain.steps, 1):
        yield replace(chain, steps=chain.steps[:count], outputs=(step.name,), cotangent="")
    for name in chain.outputs:
        if chain.cotangent or len(chain.outputs) > 1:
            yield replace(chain, outputs=tuple(other for other in chain.outputs if other != name))
    if chain.cotangent:
        for count, step in enumerate(chain.steps, 1):
            ones = f"torch.ones_like({step.name})"
            yield replace(chain, steps=chain.steps[:count], outputs=(), cotangent=ones)
            if count < len(chain.steps):
                new = Input(_new_name(chain), *layouts[step.name], "R", 0)
                yield Chain((*chain.inputs, new), chain.steps[:count], (), new.name)
        for x in chain.inputs:
            yield _with_input(chain, x._replace(needs_gradient=False))


def _new_name(chain):
    return f"x{1 + max((int(x.name[1:]) for x in chain.inputs), default=0)}"


def _fewer_steps(chain, layouts):
    for step in reversed(chain.steps[:-1]):
        shape, dtype = layouts[step.name]
        is_leaf = bool(chain.cotangent) and dtype.is_floating_point
        plain = "R" if dtype.is_floating_point or dtype.is_complex else "R * 4"
        for values in dict.fromkeys([plain, *(x.values for x in chain.inputs[:1])]):
            new = Input(_new_name(chain), shape, dtype, values, 0, is_leaf)
            yield _substituted(replace(chain, inputs=(*chain.inputs, new)), step, new.name)
    for step in chain.steps:
        for name in dict.fromkeys(variables_in(step.expression)):
            if len(chain.steps) > 1:
                yield _substituted(chain, step, name)


def _smaller_tensors(chain, layouts):
    rank = max((len(x.shape) for x in chain.inputs), default=0)
    for axis in range(rank):
        shorter = [
            x._replace(shape=x.shape[:axis] + x.shape[axis + 1 :]) if len(x.shape) == rank else x
            for x in chain.inputs
        ]
        yield replace(chain, inputs=tuple(shorter))
    for size in sorted({size for x in chain.inputs for size in x.shape}, reverse=True):
        power = 1 << (size - 1).bit_length() >> 1
        for smaller in sorted({1, 2, size // 8, size // 2, power, power + 1}):
            if 0 < smaller < size:
                yield from _resized(chain, size, smaller)


def _resized(chain, size, smaller):
    def edit(code):
        return re.sub(rf"(?<![\w.-]){size}(?![\w.])", str(smaller), code)

    shapes = [tuple(smaller if n == size else n for n in x.shape) for x in chain.inputs]
    inputs = [
        x._replace(shape=shape, values=edit(x.values) if "%" in x.values else x.values)  # indices
        for x, shape in zip(chain.inputs, shapes, strict=True)
    ]
    resized = replace(chain, inputs=tuple(inputs))
    yield resized
    yield _edited(resized, edit)


def _plainer_values(chain, layouts):
    for x in chain.inputs:
        is_float = x.dtype.is_floating_point or x.dtype.is_complex
        if x.values != "R":
            yield _with_input(chain, x._replace(values="R" if is_float else "I"))
    for dtype in dict.fromkeys(x.dtype for x in chain.inputs):
        plain = torch.float32 if dtype.is_floating_point or dtype.is_complex else torch.int64
        inputs = tuple(x._replace(dtype=plain) if x.dtype == dtype else x for x in chain.inputs)
        yield _edited(
            replace(chain, inputs=inputs),
            lambda code, a=dtype, b=plain: code.replace(str(a), str(b)),
        )
