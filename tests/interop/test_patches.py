"""Every change to another library is declared, made through the registry and in the manual."""

import json
import sys
import types

import pytest

from tests.helpers import ROOT, run_python
from tests.interop import patches_page
from torch_weft.patches import registry


@pytest.fixture
def library(monkeypatch):
    """A library to patch, and a registry that forgets this test's declarations."""
    module = types.ModuleType("some_library")
    module.__version__, module.double = "2.13.0", lambda x: 2 * x
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(registry, "PATCHES", dict(registry.PATCHES))
    return module


def add_one(original, x):
    return original(x) + 1


def test_the_page_is_current():
    advice = "run `python -m tests.interop.patches_page`"
    assert patches_page.PAGE.read_text() == patches_page.render(), advice


def test_a_patch_waits_for_its_occasion_and_is_made_once(library):
    registry.wrap("some_library.double", "It is one short.", when="later")(add_one)
    registry.apply(__name__)
    registry.apply("another.module", "later")
    assert library.double(3) == 6
    for _ in range(2):
        registry.apply(__name__, "later")
        assert library.double(3) == 7


def test_a_second_declaration_is_refused(library):
    registry.wrap("some_library.double", "It is one short.")(add_one)
    with pytest.raises(ValueError, match=f"some_library.double is already patched by {__name__}"):
        registry.replace("some_library.double", "It is wrong.")(lambda original: abs)


@pytest.mark.parametrize(
    ("version", "is_patched"),
    [("2.9.1", False), ("2.12.0a0+git1", True), ("2.13.1+cpu", True), ("2.14.0.dev1", False)],
)
def test_versions_take_effect(library, version, is_patched):
    library.__version__ = version
    registry.wrap("some_library.double", "It is one short.", since="2.12", before="2.14")(add_one)
    registry.apply(__name__)
    assert library.double(3) == 6 + is_patched


def test_a_missing_target_is_an_error_unless_it_may_be_missing(library):
    registry.wrap("some_library.triple", "It is one short.", if_present=True)(add_one)
    registry.apply(__name__)
    assert not hasattr(library, "triple")
    registry.wrap("some_library.halve", "It is one short.")(add_one)
    with pytest.raises(AttributeError, match="halve"):
        registry.apply(__name__)


def test_no_other_library_changes_without_a_declaration():
    script = ROOT / "tests/interop/scripts/find_patches.py"
    report = json.loads(run_python(script.read_text()).stdout)
    planted = ["Module.sync", "_global_forward_hooks"]
    planted = ["jax.numpy.tanh", *(f"torch.nn.modules.module.{name}" for name in planted)]
    assert report == {"not applied": [], "undeclared": planted}


def test_the_import_changes_nothing_for_a_program_on_the_cpu():
    script = (ROOT / "tests/interop/scripts/cpu_programs.py").read_text()
    without, with_it = (
        [line for line in run_python(first + script).stdout.splitlines() if "result:" in line]
        for first in ("", "import torch_weft\n")
    )
    assert with_it == without and len(without) == 7
