"""The two right outcomes of a loop under `compile`."""

import warnings

import torch_weft
from tests.helpers import assert_same


def assert_replays_like_cpu(program, at_least=3):
    """`program(device, compile)` runs a loop."""
    assert_same(program("weft", torch_weft.compile), program("cpu", lambda f: f))
    assert torch_weft.metrics().replays >= at_least, torch_weft.explain()


def assert_runs_uncaptured(program, reason):
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = program("weft", torch_weft.compile)
    assert_same(result, program("cpu", lambda f: f))
    [message] = [str(w.message) for w in caught if w.category is torch_weft.UncapturedWarning]
    assert reason in message, message
    assert any(reason in key for key in torch_weft.metrics().uncaptured)
    assert torch_weft.metrics().replays == 0
