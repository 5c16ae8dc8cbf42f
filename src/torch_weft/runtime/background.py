"""Has another process compile, while this one goes on.

A thread would not do. Tracing holds the GIL, for which every operator would then wait; XLA cannot
be stopped, and crashes a process that exits around it; and the compiler's memory would stay here.
"""

import atexit
import contextlib
import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import torch

from torch_weft.compiler.ir import Constants
from torch_weft.compiler.rules.ops.control_flow import CONTROL_FLOW
from torch_weft.compiler.rules.table import rule_for
from torch_weft.graph.layout import Layout, layout_for
from torch_weft.graph.nodes import Builtin, Graph
from torch_weft.internals.torch_names import OpOverload
from torch_weft.platforms import CPU
from torch_weft.runtime.interrupts import uninterrupted
from torch_weft.runtime.options import Options, options

_SERVER = f"{__package__}.compile_server"


class Request(NamedTuple):
    graph: Graph
    constants: Constants
    default_dtype: torch.dtype
    options: Options


class Reply(NamedTuple):
    payload: bytes = b""  # as the disk cache stores it
    seconds: float = 0.0
    failure: str = ""


@dataclass(eq=False)
class Job:
    """It is abandoned once nothing else refers to it."""

    request: bytes
    reply: Reply | None = None


def can_send(graph: Graph) -> bool:
    """Only ATen's operators mean the same in a new process; `call_jax` holds the user's code."""
    ops = {call.op for call in graph.calls if type(call.op) is not Builtin} - {CONTROL_FLOW}
    flows = [call.args[-1] for call in graph.calls if call.op is CONTROL_FLOW]
    if not all(can_send(body.graph) for flow in flows for body in flow.bodies):
        return False
    return all(op.namespace == "aten" and _is_ours(rule_for(op).lower) for op in ops)


def _is_ours(function: Callable[..., object]) -> bool:
    return str(getattr(function, "func", function).__module__).startswith(("torch_weft.", "jax."))


def _operator(namespace: str, name: str, overload: str) -> OpOverload:
    return getattr(getattr(getattr(torch.ops, namespace), name), overload)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, OpOverload):
            return _operator, (value.namespace, *value.__name__.split("."))
        return (layout_for, value.key) if type(value) is Layout else NotImplemented


class _Batch:
    """A process, and the jobs that it works through. It ends when its standard input closes."""

    def __init__(self, jobs: list[Job]) -> None:
        self.jobs = list(map(weakref.ref, jobs))
        with contextlib.ExitStack() as stack, tempfile.TemporaryFile() as requests:
            self._replies = stack.enter_context(tempfile.TemporaryFile())
            self._errors = stack.enter_context(tempfile.TemporaryFile())
            pickle.dump([job.request for job in jobs], requests)
            requests.seek(0)
            descriptors = requests.fileno(), self._replies.fileno()
            path = os.pathsep.join(map(os.path.abspath, sys.path))
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", _SERVER, *map(str, descriptors)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                pass_fds=descriptors,
                env=os.environ | {"PYTHONPATH": path, "JAX_PLATFORMS": CPU.name},
                start_new_session=True,  # so that Ctrl-C, which the user may catch, spares it
            )
            self._files = stack.pop_all()

    def deliver(self) -> None:
        """After the process has ended. If it died, the job at hand fails and the rest wait."""
        self._replies.seek(0)
        for reference in self.jobs:
            reply = _next_reply(self._replies)
            if (job := reference()) is not None:
                job.reply = reply or Reply(failure=self._cause_of_death())
            if reply is None:
                break

    def _cause_of_death(self) -> str:
        if (status := self.process.returncode) == -signal.SIGKILL:
            return "the compiler's process was killed, perhaps for want of memory"
        self._errors.seek(0)
        last_words = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"the compiler's process ended with status {status}: {last_words}"

    def close(self) -> None:
        self._files.close()
        if self.process.stdin:
            self.process.stdin.close()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _next_reply(file: IO[bytes]) -> Reply | None:
    try:
        return pickle.load(file)
    except (EOFError, pickle.UnpicklingError):
        return None


class Background:
    """One process at a time. There is no thread: work moves on whenever `poll` is called."""

    def __init__(self) -> None:
        self._jobs: list[weakref.ref[Job]] = []
        self._batch: _Batch | None = None

    def submit(self, graph: Graph, constants: Constants, default_dtype: torch.dtype) -> Job:
        _Pickler(file := io.BytesIO()).dump(Request(graph, constants, default_dtype, options))
        self._jobs.append(weakref.ref(job := Job(file.getvalue())))
        return job

    def poll(self) -> None:
        with uninterrupted():
            if (batch := self._batch) is not None:
                if batch.process.poll() is not None:
                    batch.deliver()
                elif any(job() for job in batch.jobs):
                    return
                self.stop()
            jobs = [job for reference in self._jobs if (job := reference()) and job.reply is None]
            self._jobs = list(map(weakref.ref, jobs))
            try:
                self._batch = _Batch(jobs) if jobs else None
            except OSError as error:
                for job in jobs:
                    job.reply = Reply(failure=f"the compiler's process did not start: {error}")

    @contextlib.contextmanager
    def leaving_a_core(self) -> Iterator[None]:
        """Around PyTorch's kernels. If one of their threads shares a core, all wait for it."""
        threads = torch.get_num_threads()
        if self._batch is None or threads == 1 or threads < _usable_cores():
            yield
            return
        try:
            torch.set_num_threads(threads - 1)
            yield
        finally:
            torch.set_num_threads(threads)

    def stop(self) -> None:
        batch, self._batch = self._batch, None
        if batch is not None:
            batch.process.kill()
            batch.process.wait()
            batch.close()

    def _after_fork(self) -> None:
        """The process is the parent's, and the child must not hold its standard input open."""
        batch, self._batch, self._jobs = self._batch, None, []
        if batch is not None:
            batch.process.returncode = 0
            batch.close()


background = Background()
atexit.register(background.stop)
os.register_at_fork(after_in_child=background._after_fork)
