"""The process that `compiler_process.py` starts. Its standard input is a socket to its parent."""

import contextlib
import os
import pickle
import queue
import socket
import threading
import time
from pathlib import Path

import torch

from torch_weft.platforms import CPU
from torch_weft.runtime import building, disk_cache
from torch_weft.runtime.backend import current_target
from torch_weft.runtime.options import options
from torch_weft.runtime.placement import place
from torch_weft.scheduling.compiler_process import Reply

_NICENESS = 5  # with more, the spinning threads of PyTorch's kernels would starve it


def _read_until_closed(parent: socket.socket, requests: queue.SimpleQueue[bytes]) -> None:
    try:
        with parent.makefile("rb") as file:
            while True:
                requests.put(pickle.load(file))
    finally:
        os._exit(0)  # even amid a compile


def _compile(request: bytes) -> bytes:
    graph, constants, default_dtype, disabled, theirs = pickle.loads(request)
    vars(options).update(theirs, platform=CPU.name, keep_freed_memory=False)
    options.disabled_passes = " ".join(disabled)
    torch.set_default_dtype(default_dtype)
    return disk_cache.serialized(building.compile(graph, constants, current_target(), place(graph)))


def main() -> None:
    os.nice(_NICENESS)
    with contextlib.suppress(OSError):  # if memory runs out, Linux is to end this process first
        Path("/proc/self/oom_score_adj").write_text("1000")
    parent, requests = socket.socket(fileno=0), queue.SimpleQueue[bytes]()
    threading.Thread(target=_read_until_closed, args=(parent, requests), daemon=True).start()
    reply, reported = Reply(), 0.0
    while True:
        parent.sendall(pickle.dumps(reply))
        try:
            reply = Reply(_compile(requests.get()))
        except Exception as error:
            reply = Reply(failure=f"{type(error).__name__}: {error}")
        reply = reply._replace(processor_seconds=time.process_time() - reported)
        reported += reply.processor_seconds


if __name__ == "__main__":
    main()
