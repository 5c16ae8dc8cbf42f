"""Samples of each of PyTorch's operators, through a dry run."""

import tomllib
import traceback
import warnings
from pathlib import Path

import torch

from tests.conformance import cases
from tests.conformance.checking import Result, brief, choose
from tests.conformance.database import entries
from tests.conformance.placement import Placement
from torch_weft.dry.recording import record
from torch_weft.dry.targets import builder_for

SAMPLES = 2
_KNOWN = tomllib.loads(Path(__file__).with_name("known_failures.toml").read_text())
KNOWN_FAILURES = {
    (target, entry)
    for group in _KNOWN["failure"]
    for target in group["targets"]
    for entry in group["entries"]
}


def check_entry(target, entry, samples=SAMPLES):
    result = Result(target, entry)
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        chosen = [
            case for _, case, _ in choose(cases.forward(entries("operators")[entry]), samples)
        ]
        result.status = "passed" if chosen else "empty"
        try:
            recorded = record(_runner(chosen), (), {})
            result.fallbacks = sorted(builder_for(target)(recorded).fallbacks)
        except Exception as error:
            result.status, result.error = "failed", f"{type(error).__name__}: {brief(error)}"
            result.trace = traceback.format_exc(limit=-8)
    return result


def _runner(chosen):
    """The samples go to the device first, or they would be the program's constants."""
    place = Placement("weft")
    for case in chosen:
        place([case.sample.input, *case.sample.args, dict(case.sample.kwargs)])
    return lambda: [case.run(place) for case in chosen]
