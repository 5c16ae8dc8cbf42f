"""What changes from one Python to the next: instructions, frames and the callables written in C."""

import argparse
import asyncio.base_events
import contextlib
import functools
import sys
import types

import pytest
import torch

from tests.replay.outcomes import assert_replays_like_cpu
from torch_weft.internals.frames import open_frame
from torch_weft.replay import bytecode


def code_in(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_in(constant)


def test_only_asynchronous_instructions_are_unknown():
    unknown = set()
    for module in (argparse, asyncio.base_events, contextlib, torch.nn.modules.module):
        for code in code_in(module.__loader__.get_code(module.__name__)):
            steps = bytecode.plan(code).values()
            unknown |= {step.name for step in steps if step.action is bytecode.Action.UNKNOWN}
    assert unknown <= {"ASYNC_GEN_WRAP", "BEFORE_ASYNC_WITH", "GET_ANEXT"}


def test_a_frame_shows_its_function_and_its_variables():
    def look(mortal, immortal):
        function, slots = open_frame(sys._getframe())
        with pytest.raises(ValueError):
            slots[look.__code__.co_varnames.index("later")]
        later = function, slots[0], slots[1]
        return later

    assert look(given := [], None) == (look, given, None)


def test_a_context_manager_gets_a_new_method():
    def program(device, compile):
        class Scale:
            def __enter__(self):
                return 2

            def __exit__(self, *_):
                pass

        @compile
        def step(x):
            with scale as factor:
                return x * factor

        scale, x = Scale(), torch.ones(2).to(device)
        before = [step(x) for _ in range(6)]
        Scale.__enter__ = lambda self: 3
        return before, step(x)

    assert_replays_like_cpu(program)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="functools.Placeholder is new in 3.14")
def test_a_partial_with_a_placeholder_reads_the_argument_that_fills_it():
    def program(device, compile):
        read = functools.partial(getattr, functools.Placeholder, "scale")
        settings, x = argparse.Namespace(scale=2), torch.ones(2).to(device)
        step = compile(lambda x: x * read(settings))
        before = [step(x) for _ in range(6)]
        settings.scale = 3
        return before, step(x)

    assert_replays_like_cpu(program)
