"""Each piece of state has one owner, and the rest of the package asks it."""

import ast
import functools

import pytest

from tests.helpers import ROOT

PACKAGE = ROOT / "src" / "torch_weft"


def is_on(node, name):
    return isinstance(node.value, ast.Name) and node.value.id == name


def is_assigned(node):
    return not isinstance(node.ctx, ast.Load)


def uses_the_tape(node):
    return is_on(node, "session") and node.attr == "tape"


def changes_the_session(node):
    return is_on(node, "session") and (is_assigned(node) or node.attr.startswith("_"))


def changes_a_cell(node):
    is_field = node.attr in ("slot", "buffer", "layout") and not is_on(node, "self")
    return is_assigned(node) and is_field


def grants_an_allowance(node):
    return is_assigned(node) and node.attr == "allowance"


def reports_a_fault(node):
    return node.attr == "unreported"


@functools.cache
def attributes_by_file():
    trees = {str(p.relative_to(PACKAGE)): ast.parse(p.read_text()) for p in PACKAGE.rglob("*.py")}
    return {
        path: [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        for path, tree in trees.items()
        if not path.startswith("compiler/")  # it may import neither the tape nor the runtime
    }


@pytest.mark.parametrize(
    ("act", "owners"),
    [
        (uses_the_tape, {"dispatch/recorder.py"}),
        (changes_the_session, {"scheduling/session.py"}),
        (changes_a_cell, {"graph/tape.py"}),
        (
            grants_an_allowance,
            {"runtime/threads.py", "scheduling/tape_keeper.py", "dispatch/recorder.py"},
        ),
        (reports_a_fault, {"runtime/threads.py", "runtime/faults.py"}),
    ],
)
def test_only_the_owner(act, owners):
    assert {path for path, nodes in attributes_by_file().items() if any(map(act, nodes))} == owners
