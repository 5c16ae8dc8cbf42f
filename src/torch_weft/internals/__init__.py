"""The private names of PyTorch and JAX that the package relies on, each with its reason.

They are looked up here, on import, so that a version that lacks one says so at once.
"""

import contextlib
import importlib
import pkgutil
from collections.abc import Iterator

import jax
import torch


@contextlib.contextmanager
def naming_versions() -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise ImportError(
            f"torch-weft cannot run on torch {torch.__version__} with jax {jax.__version__}: "
            f"{error}. It needs torch 2.11 or later and jax 0.10 or later; a newer release may "
            "have removed something that it uses."
        ) from error


with naming_versions():
    for _module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{_module.name}")
