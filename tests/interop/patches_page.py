"""`python -m tests.interop.patches_page` writes docs/reference/patches.md from the registry."""

import collections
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

`python -m tests.interop.patches_page` writes this page from
[the declarations](../../src/torch_weft/patches/registry.py). A test fails if it is stale, or if a
library is changed with no declaration. A version is that of the target's library.
"""


def declared_patches():
    """All of them, those of modules that `import torch_weft` leaves for later too."""
    for path in SOURCE.rglob("*.py"):
        if "registry" in path.read_text():
            parts = path.relative_to(SOURCE).with_suffix("").parts
            importlib.import_module(".".join(parts).removesuffix(".__init__"))
    return [patch for patch in registry.PATCHES.values() if patch.module.startswith("torch_weft")]


def target(patch):
    name, colon, part = patch.target.partition(": ")
    limits = [f"from {patch.since}"] * bool(patch.since)
    limits += [f"before {patch.before}"] * bool(patch.before)
    limits += ["if present"] * patch.if_present
    return f"`{name}`{colon}{part}" + f" ({', '.join(limits)})" * bool(limits)


def items(patches):
    """A module's patches that have one reason share an item."""
    alike = collections.defaultdict(list)
    for patch in patches:
        alike[patch.module.replace(".", "/") + ".py", patch.reason].append(target(patch))
    for (path, reason), targets in alike.items():
        yield f"- [{', '.join(targets)}](../../src/{path}). {reason}"


def occasion(patch):
    """Libraries share a list, though each is patched at its own import."""
    if patch.when == registry.ON_IMPORT:
        return 0, f"On `{patch.when}`"
    if patch.when.startswith("import "):
        return 1, "When the library is imported"
    return 2, f"On `{patch.when}`" if patch.when.endswith(")") else f"When {patch.when}"


def render():
    lines = [INTRODUCTION]
    patches = sorted(declared_patches(), key=lambda p: (occasion(p), p.module, p.target))
    for (_, heading), group in itertools.groupby(patches, occasion):
        lines += [f"## {heading}", "", *items(group), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render())
