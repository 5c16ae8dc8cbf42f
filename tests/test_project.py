"""The shape of the project: its layers, its docs and its main example."""

import ast
import re
import shutil
import sys

import pytest

from tests.helpers import ROOT, examples_in, run_examples, run_python

# Each may import the ones before it.
LAYERS = ["types", "internals", "graph", "compiler", "runtime", "dispatch", "device", "patches"]
PACKAGE = ROOT / "src" / "torch_weft"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    allowed = tuple(f"torch_weft.{lower}." for lower in LAYERS[: LAYERS.index(layer) + 1])
    for path in (PACKAGE / layer).rglob("*.py"):
        for name in imports_of(path):
            assert not name.startswith("torch_weft") or name.startswith(allowed), f"{path}: {name}"
            assert layer != "graph" or "jax" not in name, f"{path}: {name}"
            assert layer != "compiler" or ".tape" not in name, f"{path}: {name}"


@pytest.mark.parametrize("page", [p for p in PAGES if examples_in(p)], ids=lambda page: page.name)
def test_examples_in_the_docs_run(page, tmp_path):
    shutil.copy(PACKAGE / "capture" / "export_format.py", tmp_path)  # as one page says to
    run_examples(page, tmp_path)


def test_every_other_example_has_a_test_of_its_own():
    """Those for `torchrun` run in tests/distributed, and those for `models` in tests/models."""
    marked = {
        (page.name, kind)
        for page in PAGES
        for kind in re.findall(r"```python (.+)", page.read_text())
    }
    expected = {
        "adding-operators.md": "source",
        "distributed.md": "torchrun",
        "ecosystem.md": "models",
    }
    assert marked == set(expected.items())
    source = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    assert all(code in source for code in examples_in(ROOT / "docs/adding-operators.md", "source"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+\.(?:md|py|svg))", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def run_example(monkeypatch, capsys, *arguments):
    from examples import train_gpt

    monkeypatch.setattr(sys, "argv", ["train_gpt.py", *map(str, arguments)])
    train_gpt.main()
    return capsys.readouterr().out


def test_gpt_example_trains_as_on_the_cpu(monkeypatch, capsys):
    outputs = [
        run_example(monkeypatch, capsys, "--steps", 12, "--sample", 2, "--device", device)
        for device in ("weft", "cpu")
    ]
    on_weft, on_cpu = ([float(x) for x in re.findall(r"([\d.]+) at ", out)[-2:]] for out in outputs)
    assert on_weft == pytest.approx(on_cpu, abs=2e-3)
    assert on_weft[1] < on_weft[0] - 1
    assert re.search(r"XLA: 1 compiles .* 9 executions, 0 fallbacks", outputs[0])


@pytest.mark.parametrize(
    ("content", "message"), [(b"short", "needs more than"), (b"\xff\xfe" * 99, "as UTF-8")]
)
def test_gpt_example_refuses_bad_text(content, message, tmp_path, monkeypatch, capsys):
    (path := tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit):
        run_example(monkeypatch, capsys, "--text", path)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["torch._C._acc", "jax.lax.erf_inv"])
def test_import_names_what_a_version_lacks(name):
    result = run_python(f"import jax, torch; del {name}; import torch_weft", check=False)
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: torch-weft cannot run on torch")
    assert name.rpartition(".")[2] in last_line
