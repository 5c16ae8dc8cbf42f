"""The process that `background.py` starts. Its arguments: open files of requests and replies."""

import contextlib
import os
import pickle
import sys
import threading
import time
from pathlib import Path

import torch

from torch_weft.compiler import pipeline
from torch_weft.platforms import CPU
from torch_weft.runtime import disk_cache
from torch_weft.runtime.backend import current_target
from torch_weft.runtime.background import Reply, Request
from torch_weft.runtime.inspection import Inspector
from torch_weft.runtime.options import options
from torch_weft.runtime.placement import place

_NICENESS = 5  # XLA's threads are to take the cores that the program leaves


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _compile(request: Request) -> Reply:
    start = time.perf_counter()
    vars(options).update(vars(request.options), platform=CPU.name, keep_freed_memory=False)
    torch.set_default_dtype(request.default_dtype)
    graph, inspector, compiled = request.graph, Inspector(), None
    try:
        compiled = pipeline.compile(
            graph, request.constants, current_target(), place(graph), inspector
        )
    finally:
        inspector.dump(compiled.executable if compiled else None)
    return Reply(disk_cache.serialized(compiled), time.perf_counter() - start)


def main() -> None:
    os.nice(_NICENESS)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with contextlib.suppress(OSError):  # if memory runs out, Linux is to end this process first
        Path("/proc/self/oom_score_adj").write_text("1000")
    with open(int(sys.argv[1]), "rb") as requests, open(int(sys.argv[2]), "wb") as replies:
        for request in pickle.load(requests):
            try:
                reply = _compile(pickle.loads(request))
            except Exception as error:
                reply = Reply(failure=f"{type(error).__name__}: {error}")
            pickle.dump(reply, replies)
            replies.flush()
    os._exit(0)  # taking PyTorch and JAX apart would only delay the replies


if __name__ == "__main__":
    main()
