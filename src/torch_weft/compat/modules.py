"""The modules of `torch_xla`, as tables of names, and what to use for the names that they lack."""

import importlib.machinery
import sys
import types
from typing import NoReturn

import torch

from torch_weft import api, spmd
from torch_weft.compat import (
    builder,
    collectives,
    fsdp,
    metrics,
    processes,
    profiler,
    reporting,
    sharding,
    steps,
    utilities,
)
from torch_weft.compat.processes import ON_INSTALL
from torch_weft.dispatch.tensors import DEVICE
from torch_weft.patches import registry


def _from(module: types.ModuleType, names: str) -> dict[str, object]:
    return {name: getattr(module, name) for name in names.split()}


def _initialize_cache(path: str, readonly: bool = False) -> None:
    if readonly:
        raise NotImplementedError("weft has no read-only cache: leave out readonly=True")
    api.configure(disk_cache=True, cache_dir=path)


MODULES: dict[str, dict[str, object]] = {
    "torch_xla": {
        **_from(steps, "compile device step sync"),
        "__version__": "2.9.0",  # the last release, whose names these are
        "device_count": lambda: 1,
        "devices": lambda: [DEVICE],
        "launch": processes.launch,
        "manual_seed": steps.set_rng_state,
    },
    "torch_xla.amp": _from(steps, "GradScaler autocast"),
    # GradScaler skips a step of PyTorch's own optimizers without a read on the host.
    "torch_xla.amp.syncfree": _from(torch.optim, "Adam AdamW SGD"),
    "torch_xla.backends": _from(utilities, "get_mat_mul_precision set_mat_mul_precision"),
    "torch_xla.core": {},
    "torch_xla.core.xla_builder": _from(
        builder, "Op Shape Type call_jax create_computation mkshape tensor_shape"
    ),
    "torch_xla.core.xla_op_registry": _from(builder, "register"),
    "torch_xla.core.xla_model": {
        **_from(steps, "add_step_closure master_print optimizer_step save wait_device_ops"),
        **_from(steps, "get_rng_state set_rng_state xla_device"),
        **_from(collectives, "all_gather all_reduce all_to_all collective_permute reduce_scatter"),
        **_from(collectives, "broadcast_master_param mesh_reduce reduce_gradients rendezvous"),
        **_from(utilities, "get_memory_info get_stablehlo is_xla_tensor optimization_barrier_"),
        "RateTracker": reporting.RateTracker,
        "send_cpu_data_to_device": utilities.send_cpu_data_to_device,
        **{f"REDUCE_{op.upper()}": op for op in ("sum", "mul", "and", "or", "min", "max")},
        "get_local_ordinal": processes.local_ordinal,
        "get_ordinal": processes.global_ordinal,
        "get_xla_supported_devices": lambda devkind=None, max_devices=None: [str(DEVICE)],
        "is_master_ordinal": processes.is_master_ordinal,
        "mark_step": steps.sync,
        "xla_device_hw": steps.device_type,
        "xrt_world_size": processes.world_size,
    },
    "torch_xla.debug": {},
    "torch_xla.debug.metrics": _from(metrics, " ".join(metrics.__all__)),
    "torch_xla.debug.profiler": {
        **_from(profiler, "StepTrace Trace start_server start_trace stop_trace"),
        **_from(profiler, "trace trace_detached"),
        "trace_me": profiler.Trace,
    },
    "torch_xla.distributed": {},
    "torch_xla.distributed.fsdp": _from(fsdp, "XlaFullyShardedDataParallel checkpoint_module"),
    "torch_xla.distributed.fsdp.wrap": _from(
        fsdp, "size_based_auto_wrap_policy transformer_auto_wrap_policy"
    ),
    "torch_xla.distributed.parallel_loader": _from(steps, "MpDeviceLoader ParallelLoader"),
    "torch_xla.distributed.spmd": {
        **_from(sharding, "ShardingSpec get_1d_mesh get_global_mesh mark_sharding set_global_mesh"),
        **_from(sharding, "HybridMesh clear_sharding"),
        "Mesh": spmd.Mesh,
    },
    "torch_xla.distributed.xla_backend": {},  # scripts import it for `init_process_group("xla")`
    "torch_xla.distributed.xla_multiprocessing": {"spawn": processes.spawn},
    "torch_xla.experimental": _from(utilities, "eager_mode eager_mode_context is_eager_mode"),
    "torch_xla.experimental.custom_kernel": _from(utilities, "flash_attention"),
    "torch_xla.runtime": {
        **_from(processes, "global_ordinal local_ordinal local_process_count world_size"),
        **_from(sharding, "global_device_count is_spmd use_spmd"),
        "addressable_device_count": lambda: 1,
        "device_type": steps.device_type,
        "global_runtime_device_count": sharding.global_device_count,
        "initialize_cache": _initialize_cache,
        "local_device_count": processes.local_process_count,
        "process_count": processes.world_size,
        "process_index": processes.global_ordinal,
    },
    "torch_xla.test": {},
    "torch_xla.test.test_utils": {
        **_from(reporting, "now print_test_update print_training_update"),
        **_from(reporting, "close_summary_writer get_summary_writer write_to_summary"),
    },
    "torch_xla.utils": {},
    "torch_xla.utils.checkpoint": _from(utilities, "checkpoint"),
    "torch_xla.utils.dlpack": _from(torch.utils.dlpack, "from_dlpack to_dlpack"),
    "torch_xla.utils.serialization": {"load": torch.load, "save": steps.save},
    "torch_xla.utils.utils": _from(utilities, "SampleGenerator getenv_as"),
}

# By a part of the name, in lower case. The first that fits is taken.
_ADVICE = {
    "fsdp": "torch.distributed.fsdp.fully_shard",
    "profiler": "torch.profiler",
    "stablehlo": "torch_weft.export or torch_weft.hlo",
    "pallas": "torch_weft.call_jax",
    "custom_kernel": "torch_weft.call_jax",
    "xla_builder": "torch_weft.call_jax",
    "op_registry": "torch_weft.call_jax",
    "memory": "torch.weft.memory_stats or torch_weft.live_tensors",
    "checkpoint": "torch.utils.checkpoint or torch.distributed.checkpoint",
    "nms": "torch_weft.ops.nms",
    "_xlac": "torch_weft.hlo, torch_weft.pending_graph or torch_weft.metrics",
    "clear_": "clear_all",
    "debug": "torch_weft.metrics or torch_weft.explain",
    "spmd": "torch_weft.spmd",
    "distributed": 'torch.distributed, with the "weft" backend',
    "amp.": "torch.amp and torch.optim",
}


def _lacking(name: str) -> str:
    fitting = (advice for part, advice in _ADVICE.items() if part in name.lower())
    advice = next(fitting, "torch.weft or torch_weft, as docs/from-torch-xla.md shows")
    return f"torch_weft.compat does not provide {name}: use {advice}"


class _Module(types.ModuleType):
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_lacking(f"{self.__name__}.{name}"))


class _Finder:
    """Python asks it for a missing submodule, and for a name that `from` does not find."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.startswith("torch_xla."):
            raise ModuleNotFoundError(_lacking(name))


def are_installed() -> bool:
    return isinstance(sys.modules.get("torch_xla"), _Module)


@registry.change(
    "sys.modules: `torch_xla` and its submodules",
    "Scripts import these names.",
    when=ON_INSTALL,
)
def _add_modules() -> None:
    for name, members in MODULES.items():
        module = sys.modules[name] = _Module(name)
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        vars(module).update(members, __spec__=spec, __path__=[], __all__=list(members))
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)


@registry.change(
    "sys.meta_path: a finder for `torch_xla`",
    "The import of a name that is not provided says what to use instead.",
    when=ON_INSTALL,
)
def _explain_missing_modules() -> None:
    sys.meta_path.insert(0, _Finder())
