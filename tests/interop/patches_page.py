"""`python -m tests.interop.patches_page` writes docs/reference/patches.md from the registry."""

import importlib
import itertools

from tests.helpers import ROOT
from torch_weft.patches import registry

PAGE = ROOT / "docs/reference/patches.md"
SOURCE = ROOT / "src"

INTRODUCTION = """\
# Patches

A device written in Python cannot supply all that PyTorch expects of one, and some libraries keep a
fixed list of devices. So weft changes the things below. The device's own kernels are not listed.

`python -m tests.interop.patches_page` writes this page from the declarations in the source. To add
a patch, declare it as [`registry.py`](../../src/torch_weft/patches/registry.py) shows, and run that
command. A test fails if the page is stale, and another if a library is changed with no declaration.

*Versions* are those of the target's library on which the patch is made. "All" is every version that
weft supports.
"""


def declared_patches():
    """All of them, those of modules that `import torch_weft` leaves for later too."""
    for path in SOURCE.rglob("*.py"):
        if "registry" in path.read_text():
            parts = path.relative_to(SOURCE).with_suffix("").parts
            importlib.import_module(".".join(parts).removesuffix(".__init__"))
    return [patch for patch in registry.PATCHES.values() if patch.module.startswith("torch_weft")]


def versions(patch):
    limits = [f"from {patch.since}"] * bool(patch.since)
    limits += [f"before {patch.before}"] * bool(patch.before)
    limits += ["those that have it"] * patch.if_present
    return ", ".join(limits).capitalize() or "All"


def row(patch):
    name, colon, part = patch.target.partition(": ")
    path = patch.module.replace(".", "/") + ".py"
    link = f"[{path.removeprefix('torch_weft/')}](../../src/{path})"
    return f"| `{name}`{colon}{part} | {patch.reason} | {versions(patch)} | {link} |"


def occasion(patch):
    """Libraries share a table, though each is patched at its own import."""
    if patch.when == registry.ON_IMPORT:
        return 0, f"On `{patch.when}`"
    if patch.when.startswith("import "):
        return 1, "When the library is imported"
    return 2, f"On `{patch.when}`" if patch.when.endswith(")") else f"When {patch.when}"


def render():
    lines = [INTRODUCTION]
    patches = sorted(declared_patches(), key=lambda p: (occasion(p), p.module, p.target))
    for (_, heading), group in itertools.groupby(patches, occasion):
        lines += [f"## {heading}", "", "| Target | Why | Versions | Code |"]
        lines += ["| --- | --- | --- | --- |", *map(row, group), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render())
