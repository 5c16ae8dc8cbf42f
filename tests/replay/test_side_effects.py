"""What a step does besides computing is never left out: it runs uncaptured, and says why."""

import contextlib
import ctypes
import datetime
import functools
import io
import logging
import mmap
import os
import pdb
import queue
import random
import sys
import threading
import time
import uuid
import warnings
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_weft
from tests.helpers import assert_same
from tests.replay.outcomes import assert_replays_like_cpu
from torch_weft.replay import bytecode, scope

CALLS = 6


def ones(device="weft"):
    return torch.ones(2).to(device)


def uncaptured(step):
    """The one warning that some calls give."""
    fast = torch_weft.compile(step)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(CALLS):
            fast(ones())
    [message] = [str(w.message) for w in caught if w.category is torch_weft.UncapturedWarning]
    assert torch_weft.metrics().replays == 0
    return message


def locked(lock):
    with lock:
        pass


LOCK, SEMAPHORE, MAPPED = threading.RLock(), threading.Semaphore(), mmap.mmap(-1, 1)
PRINTING = torch.jit.CompilationUnit("def run():\n    print(1)\n")
OPERATORS = torch.library.Library("side_effects", "DEF")
OPERATORS.define("on_host(int n) -> int")
OPERATORS.impl("on_host", abs, "CompositeImplicitAutograd")
EFFECTS = {
    "it prints": lambda: print(end=""),
    "it prints ": lambda: list(map(print, [])),
    "it uses the clock": lambda: time.perf_counter() < 0,
    "it uses the clock ": lambda: datetime.datetime.now().year,
    "it uses a file": lambda: open(__file__).close(),
    "it uses a file ": lambda: torch.save(1, os.devnull),
    "it calls stat of posix": lambda: os.path.exists(__file__),
    "it calls crc32 of zlib": lambda: zlib.crc32(b""),
    "it uses MAPPED": lambda: MAPPED[0],
    "it uses a lock": lambda: locked(LOCK),
    "it uses a lock ": lambda: (LOCK.acquire(), LOCK.release()),
    "it uses a lock  ": lambda: locked(SEMAPHORE),
    "it gives a warning": lambda: warnings.warn("again", stacklevel=1),
    "random numbers on the host": lambda: uuid.uuid4().int < 0,
    "it reads the device's statistics": lambda: torch.weft.memory_allocated() < 0,
    "it reads the variables of its callers": lambda: sys._getframe(3).f_locals is None,
    "it runs side_effects.on_host": lambda: torch.ops.side_effects.on_host(1),
    "it prints  ": lambda: PRINTING.run(),
    "it prints   ": lambda: type(PRINTING.run).__call__(PRINTING.run),
    "it seeds a random generator": lambda: torch.weft.manual_seed(1),
}


@pytest.mark.parametrize("reason", EFFECTS)
def test_an_effect_is_named_with_the_users_line(reason):
    effect = EFFECTS[reason]
    message = uncaptured(lambda x: (effect(), x * 2)[1])
    assert reason.strip() in message and f"(at {__file__}:" in message


def test_every_record_arrives(tmp_path):
    log, waiting = logging.Logger("audit"), queue.SimpleQueue()
    with open(tmp_path / "records", "w") as file:
        log.addHandler(logging.StreamHandler(file))
        assert "it logs a message" in uncaptured(lambda x: log.error("logged"))
        assert "it uses a file" in uncaptured(lambda x: file.write("written\n"))
        assert "of _queue" in uncaptured(lambda x: waiting.put(1))
    assert (tmp_path / "records").read_text() == "logged\n" * CALLS + "written\n" * CALLS
    assert waiting.qsize() == CALLS


@pytest.mark.filterwarnings("ignore::torch_weft.UncapturedWarning")
def test_what_is_silent_replays_until_it_is_switched_on(caplog):
    log = logging.getLogger("silent")
    once = functools.cache(log.warning)

    @torch_weft.compile
    def step(x):
        logging.getLogger("silent").debug("each time")
        once("once")
        warnings.warn("ignored", stacklevel=1)
        with torch.profiler.record_function("doubling"):
            return x * 2

    with warnings.catch_warnings(action="ignore"):
        for _ in range(CALLS):
            step(ones())
        assert torch_weft.metrics().replays == CALLS - 3
        with caplog.at_level(logging.DEBUG, "silent"):
            step(ones()), step(ones())
    assert caplog.messages == ["once", "each time", "each time"]
    with warnings.catch_warnings(action="ignore"):
        step(ones()), step(ones())
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="ignored"):
        step(ones())


@pytest.mark.filterwarnings("error::torch_weft.UncapturedWarning")
def test_what_pytorch_does_on_the_host_replays():
    def program(device, compile):
        def step(x):
            (future := torch.futures.Future()).set_result([x])  # it pickles its result in memory
            return torch.einsum("ij,jk,kl->il", x, x, future.value()[0])  # planned with decimals

        step = compile(step)
        return [step(torch.full((2, 2), float(index)).to(device)) for index in range(CALLS)]

    assert_replays_like_cpu(program)


def in_a_library(source):
    namespace = {"__name__": "library"}
    exec(compile(source, scope.LIBRARY_PATHS[1] + "library.py", "exec"), namespace)
    return namespace


def test_a_replay_takes_the_lock_of_a_library():
    library = in_a_library(
        "def predict(x):\n    with lock:\n        return x * a - x * b\n",
    )
    a, b, lock = ones(), ones(), threading.Lock()
    library.update(a=a, b=b, lock=lock)
    predict, found = torch_weft.compile(library["predict"]), []
    for _ in range(CALLS):
        predict(ones())
    assert torch_weft.metrics().replays == CALLS - 3
    request = threading.Thread(target=lambda: found.append(predict(ones()).tolist()))
    with lock:
        a.add_(1)
        request.start()
        request.join(0.2)
        b.add_(1)
    request.join()
    assert found == [[0, 0]]


def changing(make):
    """`make()` gives a function that reads a number, and one that changes it."""

    def program(device, compile):
        read, change = make()
        step = compile(lambda x: x * read())
        before = [step(ones(device)) for _ in range(CALLS)]
        with change() or contextlib.nullcontext():
            return before, step(ones(device))

    return program


def a_librarys_cached_object():
    library = in_a_library(
        "import functools, types\n"
        "settings = functools.cache(lambda: types.SimpleNamespace(scale=2))"
    )
    settings = library["settings"]
    return lambda: settings().scale, lambda: setattr(settings(), "scale", 3)


def a_librarys_cache_that_is_cleared(size=None):
    library = in_a_library(
        f"import functools\nread = functools.lru_cache({size})(lambda key: scale)"
    )
    read, library["scale"] = library["read"], 2

    def change():
        library["scale"] = 3
        read.cache_clear()
        read(key=1)

    return lambda: read(key=1), change


def a_bounded_cache_that_is_cleared():
    return a_librarys_cache_that_is_cleared(size=4)


def a_field_in_c():
    shared = ctypes.c_int(2)
    return lambda: shared.value, lambda: setattr(shared, "value", 3)


def a_flag_of_pytorchs():
    return lambda: 1 + torch.backends.mkldnn.enabled, lambda: torch.backends.mkldnn.flags(False)


def autocast_on_the_host():
    third = torch.full((1, 1), 1 / 3)
    return lambda: (third @ third).item(), lambda: torch.autocast("cpu")


def the_seed():
    torch.weft.manual_seed(1)
    return torch.weft.initial_seed, lambda: torch.weft.manual_seed(2)


def a_draw_that_is_put_back():
    def read():
        state = torch.get_rng_state()
        return torch.rand(()).item(), torch.set_rng_state(state)

    torch.manual_seed(0)
    return lambda: read()[0], lambda: torch.manual_seed(1) and None


@pytest.mark.filterwarnings("error::torch_weft.UncapturedWarning", "ignore:TF32")
@pytest.mark.parametrize(
    "make",
    [
        a_librarys_cached_object,
        a_librarys_cache_that_is_cleared,
        a_bounded_cache_that_is_cleared,
        a_field_in_c,
        a_flag_of_pytorchs,
        autocast_on_the_host,
        the_seed,
        a_draw_that_is_put_back,
    ],
)
def test_state_that_c_keeps_is_guarded(make):
    assert_replays_like_cpu(changing(make))


def test_the_choice_of_attention_is_part_of_the_signature():
    step = torch_weft.compile(lambda x: F.scaled_dot_product_attention(x, x, x))
    x = torch.ones(1, 1, 2, 2).to("weft")
    for _ in range(4):
        step(x)
    with sdpa_kernel(SDPBackend.MATH):
        assert_same(step(x), x.cpu())
    assert torch_weft.metrics().replays == 1


def test_an_unknown_instruction_is_a_reason(monkeypatch):
    monkeypatch.delitem(bytecode._ACTIONS, "UNARY_INVERT")
    assert "UNARY_INVERT" in uncaptured(lambda x: ~x.bool())


def test_a_breakpoint_stops_in_the_step_at_every_call(monkeypatch):
    def stop():
        commands = io.StringIO("next\np ('shape', *y.shape)\ncontinue\n")
        debugger = pdb.Pdb(stdin=commands, stdout=output, nosigint=True, readrc=False)
        debugger.set_trace(sys._getframe(1))

    def step(x):
        y = x * 2
        breakpoint()
        z = y + 1
        return z * 2

    output = io.StringIO()
    monkeypatch.setattr(sys, "breakpointhook", stop)
    assert "debugger" in uncaptured(step)
    assert output.getvalue().count("-> z = y + 1") == CALLS
    assert output.getvalue().count("('shape', 2)") == CALLS


def test_a_trace_function_sees_every_call():
    def step(x):
        return x * 2

    fast, seen = torch_weft.compile(step), []
    for _ in range(CALLS):
        fast(ones())
    sys.settrace(lambda frame, *_: seen.append(frame.f_code))
    try:
        with pytest.warns(torch_weft.UncapturedWarning, match="trace function"):
            fast(ones())
    finally:
        sys.settrace(None)
    fast(ones())
    assert seen.count(step.__code__) == 1
    assert torch_weft.metrics().replays == CALLS - 2


@pytest.mark.filterwarnings("error::torch_weft.UncapturedWarning")
def test_another_threads_draws_are_not_the_steps():
    def draw():
        while not is_done.wait(0.0005):
            random.random(), np.random.rand(), torch.rand(1)

    step = torch_weft.compile(lambda x: [F.dropout(x + index) for index in range(50)][-1])
    is_done, thread = threading.Event(), threading.Thread(target=draw)
    thread.start()
    try:
        for _ in range(40):
            step(ones())
    finally:
        is_done.set()
        thread.join()
    assert torch_weft.metrics().replays == 36  # and one call to compare
