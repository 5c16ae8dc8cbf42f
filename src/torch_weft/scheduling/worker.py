"""The one thread that imports JAX, loads programs and has them compiled, while the job goes on."""

import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from torch_weft.diagnostics.metrics import Counters
from torch_weft.diagnostics.timing import Activity, leave_out_this_thread, timed
from torch_weft.internals.torch_names import plain_functions, plain_kernels

T = TypeVar("T")
_WORK_SECONDS, _REST_SECONDS = 0.003, 0.009
_HURRY_SECONDS = 0.2
_IDLE_SECONDS = 20.0
# On Python 3.12, a profile function in this thread can cost another thread's tracer its events.
_CAN_PACE = sys.version_info[:2] != (3, 12)


class Job(Generic[T]):
    """Once it is done, it has a result or a failure."""

    def __init__(self, work: Callable[["Job[T]"], T], is_in_background: bool) -> None:
        self._work, self.is_in_background = work, is_in_background
        self.result: T | None = None
        self.failure = ""
        self.counters = Counters()  # its own, since it does not hold the session's lock
        self.processor_seconds = 0.0
        self.is_cancelled = False
        self.done = threading.Event()

    def stop_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise InterruptedError("it is no longer wanted")

    def run(self) -> None:
        start = time.thread_time()
        try:
            self.stop_if_cancelled()
            with plain_kernels(), plain_functions(), timed(Activity.COMPILING):
                self.result = self._work(self)
        except BaseException as error:
            if not (self.is_in_background or isinstance(error, Exception)):
                raise  # such as Ctrl-C
            self.failure = f"{type(error).__name__}: {error}"
        self.processor_seconds += time.thread_time() - start
        self.done.set()


class Worker:
    def __init__(self, when_idle: Callable[[], object]) -> None:
        self._when_idle = when_idle
        self._jobs = queue.SimpleQueue[Job]()
        self._thread: threading.Thread | None = None
        self._rest_at = self._hurry_until = 0.0

    def submit(self, job: Job) -> None:
        try:
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="weft-compiler", daemon=True)
                thread.start()
                self._thread = thread
        except RuntimeError as error:
            job.failure = f"no thread could be started: {error}"
            job.done.set()
        else:
            self._jobs.put(job)

    def hurry(self) -> None:
        """Someone waits for the thread, so for a moment it need not rest."""
        self._hurry_until = time.perf_counter() + _HURRY_SECONDS

    def _serve(self) -> None:
        leave_out_this_thread()
        if sys.gettrace() or sys.getprofile():
            sys.settrace(None)
            sys.setprofile(None)
        while True:
            try:
                self._run(self._jobs.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                self._when_idle()

    def _run(self, job: Job) -> None:
        if not _CAN_PACE:
            job.run()
            return
        sys.setprofile(self._pace)
        job.run()
        sys.setprofile(None)

    def _pace(self, *_: object) -> None:
        """Keeps this thread off the GIL for most of the time.

        Each of PyTorch's operators lets go of the GIL, and then waits 5 ms for a busy thread to
        give it back. Unpaced, a step would last until JAX was imported and the graph traced.
        """
        if (now := time.perf_counter()) > self._rest_at:
            if now > self._hurry_until:
                time.sleep(_REST_SECONDS)
            self._rest_at = time.perf_counter() + _WORK_SECONDS
