"""Runs chains in a process of their own, which XLA may crash.

The parent never runs an operator, so each new worker is a fork of it, with nothing to import.
"""

import faulthandler
import gc
import multiprocessing
import resource
import signal
import warnings

import torch
import torch._dynamo  # a dispatch mode imports it, which would slow every new worker

import torch_weft
from tests.chains.chain import Chain
from tests.chains.generator import REFUSALS
from tests.chains.growth import larger_forms
from tests.chains.judge import Fault, judge
from tests.chains.rounding import Undefined
from tests.helpers import forget_everything
from tests.sizes.padding import poisoned_padding

_PATIENCE_SECONDS = 120
_padded_runs = []


class Died(Exception):
    """Its argument is the `Fault`."""


class Worker:
    def __init__(self, options, padding=None):
        """With `padding`, "xla" or "aten", each chain runs padded, with those kernels."""
        self.options, self.padding, self._process = options, padding, None

    def call(self, function, *arguments):
        if self._process is None:
            context = multiprocessing.get_context("fork")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, self._pipe, self.options))
            self._process.start()
            theirs.close()
        self._pipe.send((function, arguments))
        if not self._pipe.poll(_PATIENCE_SECONDS):
            self.stop()
            raise Died(Fault("hang", f"no answer in {_PATIENCE_SECONDS} seconds"))
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionResetError):
            self._process.join()
            code = self._process.exitcode
            self.stop()
            if code >= 0:
                raise RuntimeError("the fuzzer itself failed; see the traceback above") from None
            raise Died(
                Fault("crash", f"the process died of {signal.Signals(-code).name}")
            ) from None

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None

    def faults(self, chains):
        """A fault or None for each chain. They share one program, unless that dies or raises."""
        try:
            verdicts = self.call(_check, chains, self.padding)
        except Died as death:
            verdicts = death.args[0]
        if not isinstance(verdicts, Fault):
            return verdicts
        if len(chains) == 1:
            return [verdicts]
        half = len(chains) // 2
        found = self.faults(chains[:half]) + self.faults(chains[half:])
        # If neither half fails, it took both, and must not be lost.
        return found if any(found) else [verdicts, *found[1:]]


def _serve(pipe, parents_end, options):
    parents_end.close()
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gc.freeze()  # or each collection would walk PyTorch and JAX
    torch.set_num_threads(1)  # flushing denormals is a setting of the thread
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "weft could not compile")
    torch_weft.configure(**options)
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        pipe.send(function(*arguments))


def _results(chains):
    arguments = [chain.arguments("weft") for chain in chains]
    torch_weft.synchronize()
    pending = [chain.run("weft", own) for chain, own in zip(chains, arguments, strict=True)]
    del arguments
    return torch_weft.to_host(pending)


def _padded_results(chain, compiles):
    forget_everything()
    with poisoned_padding(compiles) as seen:
        [results] = [_results([form]) for form in (*larger_forms(chain), chain)][-1]
    _padded_runs.append(bool(seen.graphs))
    return results


def count_padded_runs():
    return sum(_padded_runs)


def _check(chains, padding):
    """A verdict for each chain, or one fault for them all."""
    try:
        is_compiled = padding == "xla"
        results = [_padded_results(c, is_compiled) for c in chains] if padding else _results(chains)
    except Exception as error:
        return Fault("error", f"{type(error).__name__}: {error}"[:400])
    return [_verdict(chain, own) for chain, own in zip(chains, results, strict=True)]


def _verdict(chain, results):
    try:
        return judge(chain, results)
    except Undefined:  # a shrunken chain, or a value that rounding can push over the edge
        return None
    except Exception as error:  # reported, so that one chain does not end a long run
        return Fault("unjudged", f"the judge raised {error!r}")


def layouts_of(chain):
    """The shape and dtype of each step's value, or None if the CPU refuses the chain."""
    names = tuple(step.name for step in chain.steps)
    try:
        chain.run()
        values = Chain(chain.inputs, chain.steps, names).run()
    except (*REFUSALS, SyntaxError, ZeroDivisionError):
        return None
    if any(value.numel() == 0 for value in values):
        return None
    return {name: (tuple(x.shape), x.dtype) for name, x in zip(names, values, strict=True)}
