"""Checks entries in forked processes, so that a crash or a hang costs one entry."""

import collections
import gc
import multiprocessing
import multiprocessing.connection
import signal
import traceback

from tests.conformance.checking import Result, check_entry

_CPU_SECONDS_PER_ENTRY = 1200  # `unique` has a thousand samples, and each compiles twice
_SECONDS_PER_ENTRY = 3600
_ENTRIES_PER_PROCESS = 400  # XLA keeps some memory for each program that it has compiled


def _serve(connection, check):
    gc.freeze()  # or each collection would walk the whole database
    while job := connection.recv():
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS_PER_ENTRY)
        signal.alarm(_SECONDS_PER_ENTRY)
        try:
            connection.send(check(*job))
        except Exception as error:
            message = f"outside any sample: {error!r}"[:400]
            connection.send(Result(*job[:2], "failed", message, traceback.format_exc()))


class _Worker:
    def __init__(self, check):
        self.connection, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        self.process = context.Process(target=_serve, args=(theirs, check), daemon=True)
        self.process.start()
        theirs.close()
        self.job, self.served = None, 0

    def give(self, job):
        self.job, self.served = job, self.served + 1
        self.connection.send(job)

    def result(self):
        try:
            return self.connection.recv()
        except EOFError:
            self.process.join()
            return Result(*self.job[:2], "crashed", f"exit code {self.process.exitcode}")

    def stop(self):
        self.process.kill()
        self.process.join()


def run_jobs(jobs, processes, check=check_entry):
    """Yields a result for each (suite, entry, samples). This process must not have used XLA."""
    waiting, busy = collections.deque(jobs), {}
    while waiting or busy:
        while waiting and len(busy) < processes:
            worker = _Worker(check)
            worker.give(waiting.popleft())
            busy[worker.connection] = worker
        for connection in multiprocessing.connection.wait(busy):
            worker = busy[connection]
            result = worker.result()
            if waiting and result.status != "crashed" and worker.served < _ENTRIES_PER_PROCESS:
                worker.give(waiting.popleft())
            else:
                busy.pop(connection).stop()
            yield result
