"""Runs PyTorch's samples below a bound: each is padded after two larger forms of it have run.

`python -m tests.sizes.samples` takes every entry, and `--compiled` runs each through XLA.
"""

import argparse
import contextlib
import itertools
import random
import sys
import traceback
import warnings

import torch
from torch.utils import _pytree as pytree

import torch_weft
from tests.conformance import cases, checking
from tests.conformance.database import entries
from tests.conformance.known import FAILURES
from tests.conformance.placement import Placement
from tests.helpers import forget_everything
from tests.sizes.padding import poisoned_padding

GROWTHS = 3, 1, 0
_TRIES_FOR_A_RUN = 5  # many a variation is of a size that its operator cannot have padded
# They declare no axes, and the CPU's own kernel crashes on their larger forms.
_UNCHECKED = ("_segment_reduce.lengths", "_segment_reduce.offsets")


def grown(value, sizes, growth, with_numbers):
    """Each dimension with one of these sizes repeats some slices, so that indices stay valid."""
    if isinstance(value, torch.Tensor):
        tensor = value.detach()
        for dim, size in enumerate(value.shape):
            tensor = tensor.index_select(
                dim, torch.arange(size + growth * (size in sizes)) % max(size, 1)
            )
        return tensor.clone().requires_grad_(value.requires_grad)
    if isinstance(value, dict):
        return {key: grown(item, sizes, growth, with_numbers) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)([grown(item, sizes, growth, with_numbers) for item in value])
    return value + growth if with_numbers and type(value) is int and value in sizes else value


def _batched(parts, growth):
    """Only the input's first dimension grows, though it may have had one element."""
    x = parts[0].detach()
    x = x.index_select(0, torch.arange(len(x) + 1 + growth) % len(x))
    return x.requires_grad_(parts[0].requires_grad), *grown(parts[1:], (), 0, False)


def _forms(case, sizes, with_numbers):
    run, (info, sample) = case.run.func, case.run.args
    for growth in GROWTHS:
        parts = [sample.input, sample.args, sample.kwargs]
        parts = grown(parts, sizes, growth, with_numbers) if sizes else _batched(parts, growth)
        other = type(sample)(parts[0], args=parts[1], kwargs=parts[2])
        unchanged = {} if case.invariant else {"invariant": None}
        yield cases._case(info, other, run, **unchanged)


def _variations(case):
    """For all sizes at once, the batch, and each size by itself, if the CPU takes those forms."""
    sample = case.sample
    leaves = pytree.tree_leaves([sample.input, sample.args, sample.kwargs])
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    if any(x.layout != torch.strided for x in tensors):
        return
    numbers = [n for x in tensors for n in x.shape] or [n for n in leaves if type(n) is int]
    sizes = sorted({n for n in numbers if n > 1})
    for chosen in dict.fromkeys([tuple(sizes), (), *((n,) for n in sizes)]):
        for with_numbers in (False, True) if tensors else (True,):
            with contextlib.suppress(Exception):
                forms = list(_forms(case, chosen, with_numbers))
                state = torch.get_rng_state()
                expected = [form.run(Placement("cpu")) for form in forms][-1]
                forms[-1].has_values &= torch.equal(state, torch.get_rng_state())
                yield forms, expected
                break


def check_entry(name, suite, limit, compiles):
    """How many of its samples' variations ran padded, and the operators that were."""
    info, padded, operators = entries("operators")[name], 0, set()
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "weft could not compile")
        found = list(suite(info))
        random.Random(0).shuffle(found)
        variations = itertools.chain.from_iterable(map(_variations, found))
        for forms, expected in itertools.islice(variations, _TRIES_FOR_A_RUN * limit):
            forget_everything()
            with poisoned_padding(compiles) as seen:
                answers = [torch_weft.to_host(form.run(Placement("weft"))) for form in forms]
            try:
                checking._check_answer(info, forms[-1], answers[-1], expected)
            except AssertionError as error:
                shapes = [checking.brief(form.sample.summary()) for form in forms[1:]]
                raise AssertionError(f"{name}: {error}\n{shapes}") from None
            padded += bool(seen.graphs)
            operators |= seen.operators if seen.graphs else set()
            if padded == limit:
                break
    return padded, operators


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sizes.samples", description=__doc__)
    parser.add_argument("entries", nargs="*")
    parser.add_argument("--limit", type=int, default=12, help="padded runs of each entry")
    parser.add_argument("--compiled", action="store_true")
    arguments, total, failures = parser.parse_args(), 0, 0
    for name in arguments.entries or [n for n in entries("operators") if n not in _UNCHECKED]:
        for suite, known in ((cases.forward, "float32"), (cases.gradients, "gradients")):
            try:
                count, operators = check_entry(name, suite, arguments.limit, arguments.compiled)
            except Exception as error:
                if (known, name) not in FAILURES:
                    failures += 1
                    print(f"FAILED {name} {known}: {checking.brief(repr(error))}", flush=True)
                    traceback.print_exception(error, limit=-4)
                checking._drain()
            else:
                total += count
                print(name, known, count, *sorted(map(str, operators)), flush=True)
    print(f"{total} padded runs passed, and {failures} entries failed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
