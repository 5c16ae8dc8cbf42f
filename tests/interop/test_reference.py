"""The reference pages name everything that is public, with the right parameters."""

import dataclasses
import importlib
import inspect
import re

import pytest
import torch

import torch_weft
from tests.helpers import ROOT
from torch_weft.compat.modules import MODULES

_, *PARTS = re.split(
    r"^## `(.*)`\n", (ROOT / "docs/reference/api.md").read_text(), flags=re.MULTILINE
)
SECTIONS = dict(zip(PARTS[::2], PARTS[1::2], strict=True))
PUBLIC = ["torch.weft", "torch_weft"]
PUBLIC += [f"torch_weft.{name}" for name in ("compat", "distributed", "ops", "spmd")]


def missing(names, text):
    return [name for name in names if not re.search(rf"`{name}[`(]", text)]


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_is_in_the_reference(name):
    module = torch.weft if name == "torch.weft" else importlib.import_module(name)
    assert missing(module.__all__, SECTIONS[name]) == []
    for function, parameters in re.findall(r"^\| `(\w+)\((.*?)\)`", SECTIONS[name], re.MULTILINE):
        documented = re.findall(r"(?:^|, )\**(\w+)", parameters)
        assert documented == list(inspect.signature(getattr(module, function)).parameters), function


def test_every_metric_is_explained():
    fields = [field.name for field in dataclasses.fields(torch_weft.Metrics)]
    assert missing(fields, (ROOT / "docs/debugging.md").read_text()) == []


def test_every_torch_xla_name_is_listed():
    modules = [name.removeprefix("torch_xla.") for name in MODULES if MODULES[name]]
    members = [member for names in MODULES.values() for member in names]
    assert missing(modules + members, (ROOT / "docs/from-torch-xla.md").read_text()) == []
