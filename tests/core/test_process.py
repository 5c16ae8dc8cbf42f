"""The device among what else a process has: tracers, signals, forks, libraries and its exit."""

import cProfile
import dataclasses
import gc
import json
import pickle
import signal
import socket
import sys
import types

import pytest
import torch

import torch_weft
from tests.helpers import run_python
from torch_weft.patches import autograd, registry


def fail_in_backward():
    def hook(grad):
        raise KeyError("from the hook")

    y = torch.ones(3).to("weft").requires_grad_() * 2
    y.register_hook(hook)
    with pytest.raises(KeyError, match="from the hook") as caught:
        y.sum().backward()
    assert caught.traceback[-1].name == "hook"


@pytest.mark.parametrize("kind", ["trace", "profile"])
def test_a_hook_raises_while_every_line_or_call_is_watched(kind):
    def watch(frame, event, argument):
        seen.add(frame.f_code.co_name)
        return watch

    seen, install, previous = set(), getattr(sys, f"set{kind}"), getattr(sys, f"get{kind}")()
    install(watch)
    try:
        fail_in_backward()
    finally:
        install(previous)
    assert "hook" in seen


def test_a_hook_raises_under_the_profiler():
    cProfile.Profile().runcall(fail_in_backward)


def test_a_postponed_signal_is_written_to_the_wakeup_descriptor_once():
    """Here it arrives in a callback of the collector. asyncio calls a handler for each byte."""

    def send(phase, info):
        if phase == "start" and not events:
            signal.raise_signal(signal.SIGUSR1)
            events.append("sent")

    events = []
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    handler = signal.signal(signal.SIGUSR1, lambda number, frame: events.append("handled"))
    descriptor = signal.set_wakeup_fd(writer.fileno())
    gc.callbacks.append(send)
    try:
        gc.collect(0)
    finally:
        gc.callbacks.remove(send)
        signal.set_wakeup_fd(descriptor)
        signal.signal(signal.SIGUSR1, handler)
    with reader, writer:
        assert (events, reader.recv(99)) == (["sent", "handled"], bytes([signal.SIGUSR1]))


def test_forks_a_bare_torchvision_and_the_exit_are_quiet(tmp_path):
    (tmp_path / "torchvision.py").touch()  # as one whose C++ did not load, it has no operators
    source = """
        import atexit, os, sys, threading
        sys.path.insert(0, sys.argv[1])

        @atexit.register
        def older_than_torch():
            progress.clear()
            assert progress.wait(60)  # daemon threads still run
            with torch.autocast("weft"):
                print((weight @ weight).dtype, weight.cumsum(0).max().item())
            torch.save(weight * 3, sys.argv[1] + "/at_exit.pt")

        import torch, torch_weft, torchvision

        class Meter:
            def __init__(self, values):
                self.values = values

            def __del__(self, write=os.write):
                write(1, b"%.1f\\n" % self.values.sum().item())

        def train():
            own = weight.clone().requires_grad_()
            while True:
                (own @ own).sum().backward()
                own.grad.sum().item()
                progress.set()

        weight, progress = torch.ones(4, 4).to("weft"), threading.Event()
        with torch_weft.configure(mode="compiled"):
            (weight + 1).cpu()
        print(len(list(torch.utils.data.DataLoader(range(3), num_workers=1))))
        meter = Meter(weight * 2)
        # Python finalizes globals that a daemon thread holds only if their module is held too.
        torch.kept_module = sys.modules["__main__"]
        for _ in range(2):
            threading.Thread(target=train, daemon=True).start()
        """
    result = run_python(source, tmp_path)
    assert (result.stdout, result.stderr) == ("3\ntorch.float16 4.0\n32.0\n", "")
    assert torch.load(tmp_path / "at_exit.pt", map_location="cpu").eq(3).all()


def test_metrics_are_plain_data():
    (torch.ones(2).to("weft") + 1).cpu()
    metrics = torch_weft.metrics()
    assert json.loads(json.dumps(dataclasses.asdict(metrics)))["host_reads"] == 1
    assert pickle.loads(pickle.dumps(metrics)) == metrics
    metrics.fallbacks["made up"] = 1
    assert not torch_weft.metrics().fallbacks


@pytest.mark.parametrize(("other", "keeps"), [("cuda", True), ("mps", True), ("meta", False)])
def test_parameters_and_so_their_ties_outlive_a_move_from_a_gpu(other, keeps, monkeypatch):
    """`module.to` asks this operator. With no GPU, its kernel gets a stand-in for the tensor."""
    kernels = []
    monkeypatch.setattr(registry._aten, "impl", lambda op, kernel, key: kernels.append(kernel))
    [patch] = [p for p in registry.PATCHES.values() if "compatible_shallow_copy" in p.target]
    patch.make()
    elsewhere = types.SimpleNamespace(device=torch.device(other), layout=torch.strided)
    here = torch.ones(1).to("weft")
    assert (kernels[0](elsewhere, here), kernels[0](here, elsewhere)) == (keeps, keeps)


def test_a_backward_pass_on_a_gpu_says_why_it_fails():
    def run_backward(roots):
        raise RuntimeError("opt_ready_stream && opt_parent_stream INTERNAL ASSERT FAILED at engine")

    with pytest.raises(RuntimeError, match="one accelerator per process"):
        autograd._Engine(types.SimpleNamespace(run_backward=run_backward)).run_backward([])


@pytest.mark.parametrize(("version", "chosen"), [("1.10.1", "weft"), ("1.16.0", "its own")])
def test_an_older_accelerate_follows_the_accelerator(version, chosen, monkeypatch):
    class PartialState:
        default_device = property(lambda self: "its own")

    monkeypatch.setitem(sys.modules, "accelerate", types.SimpleNamespace(__version__=version))
    state = types.SimpleNamespace(PartialState=PartialState)
    monkeypatch.setitem(sys.modules, "accelerate.state", state)
    patch = registry.PATCHES["accelerate.state.PartialState.default_device"]
    monkeypatch.setattr(patch, "is_applied", False)
    registry.apply(patch.module, patch.when)
    assert str(PartialState().default_device) == chosen
