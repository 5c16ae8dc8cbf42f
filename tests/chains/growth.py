"""The same chain at other sizes, after which the device pads it."""

import contextlib
import dataclasses
import re
from random import Random

from tests.chains.generator import REFUSALS

_TRIES = 4


def _grown(chain, sizes, growth, in_source):
    def edit(code):
        if not in_source:
            return code
        numbers = r"(?<![\w.-])\d+(?![\w.])"
        return re.sub(numbers, lambda n: str(larger(int(n[0]))), code)

    def larger(size):
        return size + growth * sizes.get(size, 0)

    inputs = tuple(x._replace(shape=tuple(map(larger, x.shape))) for x in chain.inputs)
    steps = tuple(step.edited(edit) for step in chain.steps)
    return dataclasses.replace(chain, inputs=inputs, steps=steps)


def larger_forms(chain):
    """Two, in which up to three of its sizes have grown. None, if the CPU refuses those tried."""
    random = Random(chain.source)
    sizes = sorted({size for x in chain.inputs for size in x.shape if size > 1})
    for _ in range(_TRIES * bool(sizes)):
        chosen = random.sample(sizes, min(len(sizes), random.choice([1, 1, 2, 3])))
        steps = {size: random.choice([1, 2, size]) if size < 64 else 4 for size in chosen}
        for in_source in (False, True):
            with contextlib.suppress(*REFUSALS):
                forms = [_grown(chain, steps, growth, in_source) for growth in (2, 1)]
                for form in forms:
                    form.run()
                return forms
    return []
