"""The devices that a dry run can be for."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from torch_weft.compiler import pipeline
from torch_weft.compiler.arguments import Placement
from torch_weft.compiler.target import Target
from torch_weft.diagnostics.inspection import Inspector
from torch_weft.dry.recording import Flags, Recorded, record
from torch_weft.dry.report import DryRun
from torch_weft.internals.lazy_jax import jax_names
from torch_weft.platforms import CUDA, TPU, Platform
from torch_weft.platforms.cuda import absent
from torch_weft.runtime.options import options

Builder = Callable[[Recorded], DryRun]


def dry_run(
    step: Callable[..., object], /, *args: object, target: str = "h100", **kwargs: object
) -> DryRun:
    """Record `step(*args, **kwargs)`, and compile it for an "h100" or lower it for a "tpu".

    No operator runs, and no state changes. Meta tensors stand for tensors on the device.
    """
    if not callable(step):
        raise TypeError(f"dry_run needs a module or a function first, not {type(step).__name__}")
    build = builder_for(target)
    return build(record(step, args, kwargs))


def builder_for(target: str) -> Builder:
    builders: dict[str, Callable[[], Builder]] = {"h100": _for_h100, "tpu": lambda: _for_tpu}
    if target not in builders:
        raise ValueError(f"target must be one of {', '.join(map(repr, builders))}, not {target!r}")
    return builders[target]()


def _target(platform: Platform, flags: Sequence[Flags]) -> Target:
    earlier = tuple((end, *by_platform[platform]) for end, by_platform in flags)
    return dataclasses.replace(platform.target("", options.disabled_passes), earlier_flags=earlier)


@functools.cache
def _for_h100() -> Builder:
    if not CUDA.is_installed():
        raise RuntimeError(
            "compiling for an H100 needs XLA's GPU compiler, though no GPU. "
            "Install it with: pip install 'torch-weft[cuda]'"
        )
    device = absent.absent_h100()
    sharding = jax_names.single_device_sharding(device)

    def build(recorded: Recorded) -> DryRun:
        graph, constants, reads, fallbacks, flags = recorded
        target = _target(CUDA, flags)
        settings = target.xla_options + absent.NO_AUTOTUNING
        target = dataclasses.replace(
            target, capability=absent.H100_CAPABILITY, xla_options=settings
        )
        placement = Placement([device], [sharding] * len(graph.input_slots()), sharding)
        inspector = Inspector()
        executable = pipeline.compile(graph, constants, target, placement, inspector).executable
        inspector.dump(executable)
        usage = executable.memory_analysis()
        assert usage is not None
        return DryRun(
            target="h100",
            is_compiled=True,
            argument_bytes=usage.argument_size_in_bytes,
            result_bytes=usage.output_size_in_bytes,
            reused_bytes=usage.alias_size_in_bytes,
            scratch_bytes=usage.temp_size_in_bytes,
            device_bytes=absent.H100_BYTES,
            host_reads=reads,
            fallbacks=fallbacks,
            hlo=str(executable.as_text()),
        )

    return build


def _for_tpu(recorded: Recorded) -> DryRun:
    """The TPU's compiler comes only with a TPU."""
    graph, constants, reads, fallbacks, flags = recorded
    inspector = Inspector()
    target = _target(TPU, flags)
    lowered = pipeline.lower(graph, constants, target, observe=inspector)
    inspector.dump(None)
    arguments, results, reused = (
        sum(graph.layout(slot).nbytes for slot in slots)
        for slots in (graph.input_slots(), graph.outputs, graph.donated)
    )
    text = lowered.stablehlo.as_text()
    return DryRun(TPU.name, False, arguments, results, reused, None, None, reads, fallbacks, text)
