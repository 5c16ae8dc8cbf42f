"""A PyTorch device that records lazily and runs through XLA: `model.to("weft")`."""

import importlib
from types import ModuleType

from torch_weft import integrations as _integrations  # noqa: F401  (declares their patches)
from torch_weft.api import (
    LiveTensor,
    configure,
    draw_graph,
    explain,
    hlo,
    live_tensors,
    metrics,
    pending_graph,
    reset_metrics,
    sync,
    synchronize,
    to_device,
    to_host,
    wait_for_compiles,
)
from torch_weft.capture.export_format import ExportedModel, ExportError, load_exported
from torch_weft.diagnostics.metrics import Metrics
from torch_weft.diagnostics.reports import RecompileWarning
from torch_weft.dispatch.call_jax import call_jax
from torch_weft.dispatch.fallback import FallbackError
from torch_weft.distributed import process_group as _process_group
from torch_weft.dry.report import DryRun
from torch_weft.dry.targets import dry_run
from torch_weft.exporting.exporter import export
from torch_weft.registration import register as _register
from torch_weft.replay import dynamo as _dynamo
from torch_weft.replay.compiled import UncapturedWarning, compile
from torch_weft.runtime.verification import VerificationError

__version__ = "0.1.0"
__all__ = [
    "DryRun",
    "ExportError",
    "ExportedModel",
    "FallbackError",
    "LiveTensor",
    "Metrics",
    "RecompileWarning",
    "UncapturedWarning",
    "VerificationError",
    "call_jax",
    "compile",
    "configure",
    "draw_graph",
    "dry_run",
    "explain",
    "export",
    "hlo",
    "live_tensors",
    "load_exported",
    "metrics",
    "pending_graph",
    "reset_metrics",
    "sync",
    "synchronize",
    "to_device",
    "to_host",
    "wait_for_compiles",
]

_register()
_dynamo.install()
_process_group.register()


def __getattr__(name: str) -> ModuleType:
    if name in ("compat", "distributed", "ops", "spmd"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
