"""The shape of the project: its layers, its docs and its main example."""

import ast
import graphlib
import io
import re
import shutil
import sys

import pytest

from tests.helpers import ROOT, examples_in, run_examples, run_python
from torch_weft.compiler.pipeline import passes_for
from torch_weft.platforms import PLATFORMS

# Each may import the ones before it. `compat` and `launcher` use the public names too.
LAYERS = ["types", "internals", "graph", "sizes", "compiler", "platforms", "native", "diagnostics"]
LAYERS += ["runtime", "scheduling", "dispatch", "device", "patches", "exporting", "replay"]
LAYERS += ["integrations", "advice", "dry", "distributed"]
PACKAGE = ROOT / "src" / "torch_weft"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    allowed = tuple(f"torch_weft.{lower}." for lower in LAYERS[: LAYERS.index(layer) + 1])
    if layer == "exporting":
        allowed += ("torch_weft.capture.export_format.",)
    if layer == "diagnostics":
        allowed += ("torch_weft.runtime.options.", "torch_weft.runtime.front.")
    for path in (PACKAGE / layer).rglob("*.py"):
        for name in imports_of(path):
            assert not name.startswith("torch_weft") or f"{name}.".startswith(allowed), (path, name)
            assert layer != "graph" or "jax" not in name, f"{path}: {name}"
            assert layer != "compiler" or ".tape" not in name, f"{path}: {name}"


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions, and those for annotations, count too."""
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    imported = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports_of(path)}
        for module, path in paths.items()
    }
    graph = {module: names & paths.keys() - {module} for module, names in imported.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(paths)


def test_only_platforms_compare_a_platforms_name():
    found = [
        f"{path}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        if PACKAGE / "platforms" not in path.parents
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Compare | ast.MatchValue)
        and re.search(
            r"'(cpu|cuda|tpu|gpu)'|\b(CPU|CUDA|TPU)\b(?!')|platform\.name", ast.unparse(node)
        )
    ]
    assert len(found) <= 3, found


def words_in(path):
    return set(re.findall(r"[a-z][a-z\d]+", path.read_text().lower()))


SOURCES = [path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".h", ".cpp")]


def test_only_integrations_name_a_library_of_models():
    libraries = {"transformers", "accelerate", "torchvision", "lightning", "peft", "diffusers"}
    libraries |= {"timm", "torchao", "safetensors", "trl", "huggingface", "torchaudio"}
    allowed = [*(PACKAGE / "integrations").iterdir(), PACKAGE / "lightning.py"]  # a public path
    named = {path: words_in(path) & libraries for path in SOURCES if path not in allowed}
    assert {path: names for path, names in named.items() if names} == {}


def test_nothing_names_a_family_of_models():
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    ordinary = {"align", "beam", "bit", "clip", "ctrl", "git", "opt"}
    families = {*CONFIG_MAPPING_NAMES, "gpt", "qwen"} - ordinary
    named = {path: words_in(path) & families for path in SOURCES}
    assert set().union(*named.values()) == set()


def test_the_manual_lists_every_pass_and_platform_rule():
    targets = [platform.target(jax_version=None) for platform in PLATFORMS.values()]
    names = {s.name for t in targets for s in (*passes_for(t), *t.primitive_passes, *t.rules)}
    page = (ROOT / "docs/internals/compiler.md").read_text()
    cells = re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", "".join(cells))) == names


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
    assert all(code in source for page in PAGES for code in examples_in(page, "source"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+\.(?:md|py|svg))", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_name_headings_that_exist(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#([^)\s]+)\)", page.read_text())
    assert [x for x in links if x[1] not in anchors(page.parent / x[0] if x[0] else page)] == []


def test_the_map_has_every_package():
    listed = re.findall(r"`(\w+)`", (ROOT / "CONTRIBUTING.md").read_text())
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= set(listed)


def run_example(monkeypatch, capsys, *arguments):
    from examples import train_gpt

    monkeypatch.setattr(sys, "argv", ["train_gpt.py", *map(str, arguments)])
    train_gpt.main()
    return capsys.readouterr().out


@pytest.mark.usefixtures("by_counts")
def test_gpt_example_trains_as_on_the_cpu(monkeypatch, capsys):
    outputs = [
        run_example(monkeypatch, capsys, "--steps", 12, "--sample", 2, "--device", device)
        for device in ("weft", "cpu")
    ]
    on_weft, on_cpu = ([float(x) for x in re.findall(r"([\d.]+) at ", out)[-2:]] for out in outputs)
    assert on_weft == pytest.approx(on_cpu, abs=2e-3)
    assert on_weft[1] < on_weft[0] - 1
    assert re.search(r"XLA: 1 compiles .* 8 executions, 0 fallbacks", outputs[0])


def test_gpt_example_prints_to_a_terminal_that_lacks_its_characters(tmp_path, monkeypatch, capsys):
    (path := tmp_path / "text").write_text("äöü" * 99, "utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    run_example(monkeypatch, capsys, "--text", path, "--steps", 1, "--sample", 3, "--device", "cpu")
    sys.stdout.flush()
    assert b"???" in written.getvalue()


@pytest.mark.parametrize(
    ("content", "message"), [(b"short", "needs more than"), (b"\xff\xfe" * 99, "as UTF-8")]
)
def test_gpt_example_refuses_bad_text(content, message, tmp_path, monkeypatch, capsys):
    (path := tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit):
        run_example(monkeypatch, capsys, "--text", path)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["torch._C._acc", "jax._src.lax.lax._convert_element_type"])
def test_import_names_what_a_version_lacks(name):
    """JAX's names are looked up when it is first needed."""
    use = "torch_weft.call_jax(abs, torch.tensor(1))"
    result = run_python(f"import jax, torch; del {name}; import torch_weft; {use}", check=False)
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: torch-weft cannot run on torch")
    assert name.rpartition(".")[2] in last_line
