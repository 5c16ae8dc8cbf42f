"""The exported model and its file.

This file imports only NumPy, the standard library and, once it has a model, JAX. Copy it to where
PyTorch is not installed, and call `load_exported`.

Version 1 of the format is a ZIP archive without compression or pickle, whose checksums detect
damage. Its members:

    manifest.json   The fields below.
    programs/N      A serialized `jax.export.Exported`. JAX's compatibility guarantees say which
                    versions of JAX read it: https://docs.jax.dev/en/latest/export/export.html
    weights/N       An array's bytes, row-major and little-endian.

The manifest's fields:

    format, version     "torch-weft-export" and 1.
    weights             By name: `file`, `dtype` and `shape`. Parameters and buffers keep their
                        names, and tied ones are stored once. Others are named `<constant N>`.
    programs            A list. Run the first whose input types fit; a symbolic size fits 2 and up.
    programs[].file     A function `(*weights, *inputs) -> (*outputs, status)`. Call it with
                        `jax_enable_x64` on.
    programs[].weights  The names of the weights that it takes, in order.
    programs[].outputs  The nest of results: "array" for the next output, {"tuple": [...]},
                        {"list": [...]}, {"dict": [[key, nest], ...]} or {"value": constant}.
    programs[].checks   An exception's name and a message for each row of `status`. A row is
                        `(failed, *details)`, and the details fill the `{}` in the message.
"""

from __future__ import annotations

import builtins
import contextlib
import errno
import json
import os
import shutil
import stat
import uuid
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    import jax

FORMAT, VERSION = "torch-weft-export", 1
_MANIFEST = "manifest.json"
# The programs count on XLA rounding narrow floats at every step, and on their barriers lasting.
_XLA_OPTIONS = {
    "xla_allow_excess_precision": False,
    "xla_disable_hlo_passes": "cse_barrier_expander",
}

Destination: TypeAlias = str | os.PathLike[str] | IO[bytes]
_Typed: TypeAlias = "jax.Array | np.ndarray | jax.core.ShapedArray"


class ExportError(RuntimeError):
    """A model cannot be exported, or a file cannot be loaded."""


class Program(NamedTuple):
    """(*weights, *inputs) -> (*outputs, status). The status has a row per check."""

    exported: jax.export.Exported
    weights: list[str]
    outputs: object  # the nest of results, as the manifest holds it
    checks: list[tuple[str, str]]  # the name of an exception's class, and its message

    @property
    def input_types(self) -> Sequence[jax.core.ShapedArray]:
        return self.exported.in_avals[len(self.weights) :]

    def accepts(self, inputs: Sequence[_Typed]) -> bool:
        """A size that is not a number is the batch size, which such a program takes from 2 up."""
        types = self.input_types
        if [(x.ndim, x.dtype) for x in inputs] != [(t.ndim, t.dtype) for t in types]:
            return False
        sizes = [
            p
            for x, t in zip(inputs, types, strict=True)
            for p in zip(x.shape, t.shape, strict=True)
        ]
        batches = {given for given, wanted in sizes if not isinstance(wanted, int)}
        fixed_agree = all(given == wanted for given, wanted in sizes if isinstance(wanted, int))
        return fixed_agree and len(batches) <= 1 and min(batches, default=2) >= 2


class ExportedModel:
    """StableHLO programs and their weights. Call it with one array per input tensor."""

    def __init__(self, programs: list[Program], weights: dict[str, np.ndarray]) -> None:
        import jax

        self.programs, self.weights = programs, weights
        self._functions = [
            jax.jit(program.exported.call, compiler_options=_XLA_OPTIONS) for program in programs
        ]
        self._on_device: dict[str, jax.Array] = {}

    def stablehlo(self) -> str:
        """The text of the main program."""
        return self.programs[0].exported.mlir_module()

    def __call__(self, *inputs: object) -> Any:
        import jax

        arrays = [x if isinstance(x, jax.Array) else np.asarray(x) for x in inputs]
        for program, function in zip(self.programs, self._functions, strict=True):
            if program.accepts(arrays):
                device = jax.local_devices(backend=program.exported.platforms[0])[0]
                with jax.enable_x64(True), jax.default_device(device):
                    for name in set(program.weights) - self._on_device.keys():
                        self._on_device[name] = jax.numpy.asarray(self.weights[name])
                    *outputs, status = function(*map(self._on_device.get, program.weights), *arrays)
                    _raise_failed_check(program, status)
                    return _build_nest(program.outputs, map(np.array, outputs))
        wanted = " or ".join(_format_types(program.input_types) for program in self.programs)
        raise ValueError(f"the exported model takes {wanted}, but got {_format_types(arrays)}")

    def save(self, path: Destination) -> None:
        """A file that is there is replaced only once the new one is whole."""
        members: dict[str, bytes | bytearray | memoryview] = {}
        programs, weights = [], {}
        for index, (exported, *fields) in enumerate(self.programs):
            members[file := f"programs/{index}"] = exported.serialize()
            programs.append({"file": file, **dict(zip(Program._fields[1:], fields, strict=True))})
        for index, (name, array) in enumerate(self.weights.items()):
            members[file := f"weights/{index}"] = array.ravel().view(np.uint8).data
            weights[name] = {"file": file, "dtype": array.dtype.name, "shape": array.shape}
        manifest = {"format": FORMAT, "version": VERSION, "programs": programs, "weights": weights}
        with replacing(path) as output, zipfile.ZipFile(output, "w") as archive:
            for file, content in {_MANIFEST: json.dumps(manifest, indent=1), **members}.items():
                archive.writestr(zipfile.ZipInfo(file), content)


@contextlib.contextmanager
def replacing(path: Destination) -> Iterator[Destination]:
    """Yields what to write to, so that a failure leaves the file at `path` as it was.

    That is a new file beside it, or `path` itself where nothing can take its place.
    """
    if not isinstance(path, str | os.PathLike) or (target := _replaceable(path)) is None:
        yield path
        return
    partial = os.path.join(os.path.dirname(target), f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                _copy_permissions(os.stat(target), file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            os.replace(partial, target)
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.EPERM):
                raise
            shutil.copyfile(partial, target)  # a mount point, or another's file in a sticky folder
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)


def _replaceable(path: str | os.PathLike[str]) -> str | None:
    """The file that `path` leads to. None for a pipe, a device, or a path that needs an error."""
    target = os.path.realpath(path)
    if os.path.exists(path):
        may_write = os.path.isfile(target) and os.access(target, os.W_OK)
    else:
        may_write = bool(os.path.basename(path)) and not os.path.lexists(target)
    folder = os.path.dirname(target)
    return target if may_write and os.path.isdir(folder) and os.access(folder, os.W_OK) else None


def _copy_permissions(old: os.stat_result, descriptor: int) -> None:
    """As far as this user may, and the file system has any."""
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def load_exported(path: str | os.PathLike[str]) -> ExportedModel:
    """Read a file that `ExportedModel.save` wrote."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _read(archive, path)
        except (ExportError, ImportError, MemoryError):
            raise
        except Exception as error:  # each layer has errors of its own for bytes it cannot parse
            raise ExportError(
                f"{path} is damaged, or is not an exported model: {error!r}"
            ) from error


def _read(archive: zipfile.ZipFile, path: object) -> ExportedModel:
    import jax
    import jax.numpy as jnp

    manifest = json.loads(archive.read(_MANIFEST))
    if manifest["format"] != FORMAT:
        raise ValueError(f"its format is {manifest['format']!r}")
    if manifest["version"] != VERSION:
        raise ExportError(
            f"{path} has version {manifest['version']} of the export format, but this reader "
            f"knows only version {VERSION}: upgrade torch-weft"
        )
    weights = {
        name: np.frombuffer(archive.read(w["file"]), jnp.dtype(w["dtype"])).reshape(w["shape"])
        for name, w in manifest["weights"].items()
    }
    programs = []
    for entry in manifest["programs"]:
        exported = jax.export.deserialize(bytearray(archive.read(entry["file"])))
        programs.append(Program(exported, *(entry[field] for field in Program._fields[1:])))
        for name, wanted in zip(entry["weights"], exported.in_avals, strict=False):
            if (weights[name].shape, weights[name].dtype) != (wanted.shape, wanted.dtype):
                raise ValueError(f"the weight {name} is not a {wanted}")
    return ExportedModel(programs, weights)


def _format_types(arrays: Sequence[_Typed]) -> str:
    return "(" + ", ".join(f"{x.dtype}[{', '.join(map(str, x.shape))}]" for x in arrays) + ")"


def _raise_failed_check(program: Program, status: jax.Array) -> None:
    rows = np.asarray(status).tolist() if program.checks else []
    for (kind, message), (failed, *details) in zip(program.checks, rows, strict=True):
        if failed:
            known = getattr(builtins, kind, None)
            if not (isinstance(known, type) and issubclass(known, Exception)):
                known = RuntimeError
            raise known(message.format(*details))


def _build_nest(nest: object, arrays: Iterator[np.ndarray]) -> object:
    match nest:
        case {"tuple": items}:
            return tuple(_build_nest(item, arrays) for item in items)
        case {"list": items}:
            return [_build_nest(item, arrays) for item in items]
        case {"dict": items}:
            return {key: _build_nest(item, arrays) for key, item in items}
        case {"value": value}:
            return value
    return next(arrays)
