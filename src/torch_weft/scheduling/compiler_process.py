"""Has another process compile: it takes no turns at the GIL, and its memory goes when it ends."""

import io
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_weft.compiler.ir import Constants
from torch_weft.compiler.rules.ops.control_flow import CONTROL_FLOW
from torch_weft.compiler.rules.table import rule_for
from torch_weft.compiler.target import Target
from torch_weft.graph.layout import Layout, layout_for
from torch_weft.graph.nodes import Builtin, Graph
from torch_weft.internals.torch_names import OpOverload
from torch_weft.platforms import CPU, host_limits
from torch_weft.runtime.backend import backend
from torch_weft.runtime.options import options
from torch_weft.scheduling.worker import Job

START_SECONDS = 3.0  # of one core, to import PyTorch and JAX
LONGEST_IN_A_THREAD = 5.0  # a compile that is not worth that start: a sixth of it holds the GIL
_OWN_BYTES = 600 << 20
_SILENT_SECONDS = 300.0  # after which whatever was started is taken for something else


class Reply(NamedTuple):
    payload: bytes = b""  # as the disk cache stores it
    failure: str = ""
    processor_seconds: float = 0.0  # since the last reply


def can_send(graph: Graph) -> bool:
    """Only weft's own rules are there in a new process; `call_jax` holds the user's code."""
    ops = {call.op for call in graph.calls if type(call.op) is not Builtin}
    flows = [call.args[-1] for call in graph.calls if call.op is CONTROL_FLOW]
    bodies = [body.graph for flow in flows for body in flow.bodies]
    return all(map(can_send, bodies)) and all(_is_ours(op, rule_for(op).lower) for op in ops)


def _is_ours(op: OpOverload, lower: Callable[..., object]) -> bool:
    module = str(getattr(lower, "func", lower).__module__)
    is_known = op.namespace in ("aten", "weft", "weft_checkpoint") and op.name() != "weft::call_jax"
    return is_known and module.startswith(("torch_weft.", "jax."))


def _operator(namespace: str, name: str, overload: str) -> OpOverload:
    return getattr(getattr(getattr(torch.ops, namespace), name), overload)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, OpOverload):
            return _operator, (value.namespace, *value.__name__.split("."))
        return (layout_for, value.key) if type(value) is Layout else NotImplemented


class CompilerProcess:
    """The worker's thread uses it; others may only `kill` it. It ends when its socket closes."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self.refusal = ""  # why it cannot be started
        self._socket: socket.socket | None = None
        self._has_answered = False

    def start_for(self, graph: Graph, target: Target, cost: float, nbytes: float) -> bool:
        """Whether it is to compile `graph`, which takes `nbytes`, as part of a job of `cost`."""
        if target.placement or not backend().platform.compiles_in_background or not can_send(graph):
            return False
        if self.process is not None and self.process.poll() is not None:
            self.stop()
        if self.process is None and cost > LONGEST_IN_A_THREAD and not self.refusal:
            has_memory = host_limits.free_memory() > 2 * (_OWN_BYTES + nbytes)
            try:
                if has_memory and host_limits.usable_cores() > 1:
                    self._start()
            except Exception as error:
                self.stop()
                self.refusal = f"the compiler's process did not start: {error}"
        return self.process is not None

    def _start(self) -> None:
        if getattr(sys, "frozen", False):  # `sys.executable` is the application itself
            raise RuntimeError("this application is frozen")
        self._socket, theirs = socket.socketpair()
        with theirs:
            theirs.setblocking(True)  # whatever `socket.setdefaulttimeout` says
            path = os.pathsep.join(map(os.path.abspath, sys.path))
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.compile_server"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": path, "JAX_PLATFORMS": CPU.name},
                process_group=0,  # so that Ctrl-C, which the user may catch, spares it
            )

    def compile(self, job: Job, graph: Graph, constants: Constants, target: Target) -> bytes | None:
        """None if it turns out that the process cannot compile at all."""
        assert self._socket is not None
        # Pickling the options themselves would add to their class, which a replay may be guarding.
        request = graph, constants, target.default_dtype, target.disabled, vars(options)
        _Pickler(file := io.BytesIO()).dump(request)
        try:
            with self._socket.makefile("rb") as replies:
                if not self._has_answered:
                    self._socket.settimeout(_SILENT_SECONDS)
                    self._has_answered = pickle.load(replies) == Reply()
                    self._socket.settimeout(None)
                self._socket.sendall(pickle.dumps(file.getvalue()), socket.MSG_NOSIGNAL)
                reply = pickle.load(replies)
        except Exception as error:
            had_answered, status = self._has_answered, self.stop()
            job.stop_if_cancelled()
            if not had_answered:
                self.refusal = f"the compiler's process did not answer: {error!r}"
                return None
            how = "was killed, perhaps for want of memory" * (status == -signal.SIGKILL)
            raise RuntimeError(f"the compiler's process {how or f'ended with {status}'}") from error
        job.processor_seconds += reply.processor_seconds
        if reply.failure:
            raise RuntimeError(reply.failure)
        return reply.payload

    def kill(self) -> None:
        if (process := self.process) is not None:
            process.kill()

    def stop(self) -> int | None:
        """Its status."""
        self.kill()
        status = self.process.wait() if self.process else None
        self.forget()
        return status

    def forget(self) -> None:
        """Also for a forked child, which must not keep its parent's compiler alive."""
        if self.process is not None:
            self.process.returncode = 0
        if self._socket is not None and (descriptor := self._socket.detach()) >= 0:
            os.close(descriptor)
        self.process, self._socket, self._has_answered = None, None, False


compiler_process = CompilerProcess()
