"""`--cuda`: makes a program that was written for CUDA run on this device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from torch_weft.api import to_device
from torch_weft.dispatch.tensors import DEVICE, DEVICE_TYPE, is_weft
from torch_weft.internals.ecosystem_names import set_on_builtin
from torch_weft.launcher import cuda_module
from torch_weft.launcher.disguise import answering, disguise_module, program_packages
from torch_weft.patches import aliases, registry
from torch_weft.patches.registry import Original
from torch_weft.replay.compiled import CompiledFunction
from torch_weft.types import Kwargs

_ON_CUDA = "the launcher is given `--cuda`"
_NAME = "cuda"
_COMPILERS_FOR_CUDA = (None, "inductor", "cudagraphs")
_BACKENDS_FOR_CUDA = ("nccl", "gloo")


def install(package: str) -> None:
    """`package` is the one that the program is started from."""
    program_packages.add(package)
    aliases.add(_NAME)
    registry.apply(__name__, _ON_CUDA)


@registry.change(
    "torch.cuda: its class, and those of its submodules",
    "The program finds `torch.weft`'s functions there. PyTorch itself finds its own.",
    when=_ON_CUDA,
)
def _disguise_modules() -> None:
    cuda, members = torch.cuda, cuda_module.members()
    for module in (cuda, cuda.graphs, cuda.memory, cuda.random, cuda.streams):
        disguise_module(module, members)
    disguise_module(cuda.nvtx, cuda_module.NVTX)


@registry.change(
    "torch.device: `type` and `__str__`",
    'They say "cuda" for this device to the program, and not to PyTorch or a library.',
    when=_ON_CUDA,
)
def _disguise_devices() -> None:
    def as_cuda(_: object, name: str) -> str:
        return name.replace(DEVICE_TYPE, _NAME)

    members = vars(torch.device)
    set_on_builtin(torch.device, "type", property(answering(members["type"].__get__, as_cuda)))
    set_on_builtin(torch.device, "__str__", answering(members["__str__"], as_cuda))


@registry.replace("torch.Tensor.is_cuda", "For the program it holds on this device.", when=_ON_CUDA)
def _is_cuda(original: Any) -> property:
    return property(answering(original.__get__, lambda tensor, truth: truth or is_weft(tensor)))


@registry.wrap("torch.Tensor.cuda", "It must move the tensor to this device.", when=_ON_CUDA)
def _to_weft(
    _: Original, tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **rest: Any
) -> torch.Tensor:
    if device is not None and torch.device(device).type != DEVICE_TYPE:
        raise RuntimeError(f"Invalid device, must be cuda device, but got {device}")
    return tensor.to(DEVICE, non_blocking=non_blocking, **rest)


def _tensor_type(kind: object) -> Any:
    """For a class such as `torch.cuda.FloatTensor`, or its name."""
    if isinstance(kind, str):
        return cuda_module.TENSOR_TYPES.get(kind.removeprefix("torch.cuda."))
    return kind if isinstance(kind, cuda_module.TensorType) else None


@registry.wrap("torch.Tensor.type", "It may be given `torch.cuda.FloatTensor`.", when=_ON_CUDA)
def _convert(original: Original, tensor: torch.Tensor, *args: object, **kwargs: object) -> object:
    if kind := _tensor_type(args[0] if args else kwargs.get("dtype")):
        return tensor.to(DEVICE, kind.dtype)
    return original(tensor, *args, **kwargs)


@registry.wrap(
    "torch.set_default_tensor_type", "It may be given `torch.cuda.FloatTensor`.", when=_ON_CUDA
)
def _set_default_type(original: Original, t: object) -> None:
    kind = _tensor_type(t)
    original(kind.on_cpu if kind else t)
    torch.set_default_device(DEVICE if kind else None)


@registry.change(
    "torch: the functions of autocast that name no device",
    "They mean CUDA, and must mean this device.",
    when=_ON_CUDA,
)
def _autocast_by_default() -> None:
    def by_default(count: int, original: Original) -> Original:
        def call(*args: object, **kwargs: object) -> object:
            is_named = len(args) + len(kwargs) > count
            return original(*args, **kwargs) if is_named else original(_NAME, *args, **kwargs)

        return aliases.Translating(getattr(original, "__wrapped__", original), call)

    registry.substitute("torch.is_autocast_enabled", functools.partial(by_default, 0))
    registry.substitute("torch.set_autocast_enabled", functools.partial(by_default, 1))
    for verb in ("get", "set"):
        call = functools.partial(getattr(torch, f"{verb}_autocast_dtype"), _NAME)
        successor = functools.partial(aliases.Translating, call=call)
        registry.substitute(f"torch.{verb}_autocast_gpu_dtype", successor)


def _compile(
    original: Original, model: Callable[..., object] | None = None, **options: object
) -> object:
    if options.get("backend") not in _COMPILERS_FOR_CUDA or options.get("disable"):
        return original(model, **options)
    if model is None:
        return functools.partial(torch.compile, **options)
    if not isinstance(model, torch.nn.Module):
        return CompiledFunction(model)
    wrapper: Any = torch.compiler.disable(model)  # it has `_orig_mod`, in its state's keys too
    wrapper.forward = CompiledFunction(model)
    return wrapper


@registry.change(
    "torch.compile: its default backend",
    "It becomes `torch_weft.compile`. Dynamo would take the branches that are not for CUDA.",
    when=_ON_CUDA,
)
def _replace_compile() -> None:
    registry.substitute("torch.compile", functools.partial(registry.around, _compile))


@registry.wrap(
    "torch.nn.DataParallel.__init__", "As with one GPU, it moves the module there.", when=_ON_CUDA
)
def _wrap_on_device(original: Original, wrapper: Any, /, *args: object, **kwargs: object) -> None:
    original(wrapper, *args, **kwargs)
    wrapper.module.to(DEVICE)


@registry.wrap(
    "torch.nn.DataParallel.forward", "As with one GPU, it moves the inputs there.", when=_ON_CUDA
)
def _forward_on_device(_: Original, wrapper: Any, /, *args: object, **kwargs: object) -> object:
    return _run_on_device(wrapper.module, args, module_kwargs=kwargs)


@registry.replace("torch.nn.parallel.data_parallel", "It would find no GPU.", when=_ON_CUDA)
def _on_one_device(_: object) -> Original:
    return _run_on_device


def _run_on_device(
    module: torch.nn.Module,
    inputs: object,
    device_ids: object = None,
    output_device: object = None,
    dim: int = 0,
    module_kwargs: Kwargs | None = None,
) -> object:
    args = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
    return module(*to_device(args), **to_device(module_kwargs or {}))


def _backend(replaced: tuple[str, ...], backend: object) -> object:
    """This device's backend takes CPU tensors too, so it also stands for "cpu:gloo,cuda:nccl"."""
    is_replaced = isinstance(backend, str) and any(name in backend.lower() for name in replaced)
    return DEVICE_TYPE if is_replaced else backend


@registry.change(
    "torch.distributed: `init_process_group`, `new_group`, `is_nccl_available` and device meshes",
    'A backend for CUDA tensors becomes "weft", and so does the type of a mesh.',
    when=_ON_CUDA,
)
def _translate_backends() -> None:
    def translate(target: str, *parameter: Any) -> None:
        def successor(function: Original) -> Original:
            return aliases.translating(function, *parameter)

        registry.substitute(target, successor)

    for module in (dist.__name__, dist.distributed_c10d.__name__):
        for name, position, replaced in (
            ("init_process_group", 0, _BACKENDS_FOR_CUDA),
            ("new_group", 2, _BACKENDS_FOR_CUDA[:1]),  # a later Gloo group is for the host
        ):
            translate(
                f"{module}.{name}", "backend", position, functools.partial(_backend, replaced)
            )
    for module in (dist.__name__, dist.device_mesh.__name__):
        translate(f"{module}.init_device_mesh", "device_type", 0)
    translate("torch.distributed.DeviceMesh.__init__", "device_type", 1)
    disguise_module(dist, {"is_nccl_available": lambda: True})
