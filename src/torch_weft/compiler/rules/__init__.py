"""ATen operators in JAX's terms, a file per family. Importing this fills the table."""

import importlib
import pkgutil

from torch_weft.compiler.rules import ops
from torch_weft.internals import naming_versions

with naming_versions():
    for _family in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"{ops.__name__}.{_family.name}")
