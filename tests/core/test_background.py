"""Compiles in another process. No test depends on time: each stops the compiler, or waits."""

import logging
import math
import os
import signal

import pytest
import torch

import torch_weft
from tests.helpers import assert_same, run_python
from torch_weft.runtime import background as background_module
from torch_weft.runtime import costs, policy
from torch_weft.runtime.background import background

pytestmark = pytest.mark.skipif(
    not torch_weft.runtime.backend.backend().platform.compiles_in_background,
    reason="this platform compiles in the foreground",
)


@pytest.fixture(autouse=True)
def in_background():
    with torch_weft.configure(background_compiles=True, strict=True):
        yield
    background.stop()


class Training:
    """Its step is a graph of some 300 nodes."""

    def __init__(self, device, wrap=lambda step: step):
        torch.manual_seed(0)
        layers = [m for _ in range(12) for m in (torch.nn.Linear(16, 16), torch.nn.Tanh())]
        self.model = torch.nn.Sequential(*layers).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        self.x = torch.randn(4, 16).to(device)
        self.step, self.steps = wrap(self._step), 0

    def _step(self):
        self.model(self.x).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def run(self, steps):
        for _ in range(steps):
            self.step()
        self.steps += steps

    def assert_as_on_the_cpu(self):
        expected = Training("cpu")
        expected.run(self.steps)
        assert_same(list(self.model.parameters()), list(expected.model.parameters()))


def started(wrap=lambda step: step):
    """A training whose compile has begun, and is held where it is."""
    training = Training("weft", wrap)
    training.run(6)
    assert not torch_weft.wait_for_compiles(timeout=0)
    compiler = background._batch.process
    compiler.send_signal(signal.SIGSTOP)
    return training, compiler


@pytest.mark.parametrize("wrap", [lambda step: step, torch_weft.compile], ids=["loop", "replay"])
def test_steps_go_on_during_a_compile_and_then_change_over(wrap, monkeypatch, caplog):
    monkeypatch.setattr("torch_weft.runtime.building._SLOW_COMPILE_SECONDS", 0)
    with caplog.at_level(logging.INFO, "torch_weft"):
        training, compiler = started(wrap)
    assert "in the background" in caplog.text
    training.run(3)
    assert (torch_weft.metrics().compiles, torch_weft.metrics().executions) == (0, 0)
    compiler.send_signal(signal.SIGCONT)
    assert torch_weft.wait_for_compiles()
    training.run(3)
    assert (torch_weft.metrics().compiles, torch_weft.metrics().executions) == (1, 3)
    training.assert_as_on_the_cpu()


def test_short_compiles_of_one_step_take_turns(monkeypatch):
    monkeypatch.setattr(costs, "compile_seconds", lambda _: 0.6)
    inputs = [torch.zeros(size).to("weft") for size in (3, 4, 5)]

    def compiles_after_a_step():
        for x in inputs:
            for _ in range(50):
                x = x + 1
            assert x[0].item() == 50
        return torch_weft.metrics().compiles

    counts = [compiles_after_a_step() for _ in range(20)]
    assert sorted(set(counts)) == [0, 1, 2, 3]


def test_a_graph_is_compiled_only_once_it_has_paid(monkeypatch):
    monkeypatch.setattr(costs, "_SECONDS_PER_NODE", 1000.0)
    training = Training("weft")
    training.run(10)
    assert "compile" not in {event.kind for event in torch_weft.explain().events}
    monkeypatch.setattr(policy.Timing, "add", lambda timing, _: setattr(timing, "total", 1e9))
    training.run(2)
    assert "(in the background)" in str(torch_weft.explain())


@pytest.mark.parametrize("options", [{"background_compiles": False}, {"mode": "compiled"}])
def test_options_keep_the_switch_by_counts(options):
    with torch_weft.configure(**options):
        Training("weft").run(6)
    assert torch_weft.metrics().executions >= 2
    assert "in the background" not in str(torch_weft.explain())


def test_a_compiler_that_is_killed_leaves_the_graph_interpreted():
    training, compiler = started()
    compiler.kill()
    with pytest.warns(UserWarning, match="could not compile"):
        assert torch_weft.wait_for_compiles()
    training.run(3)
    assert "perhaps for want of memory" in str(torch_weft.explain())
    assert torch_weft.metrics().executions == 0
    training.assert_as_on_the_cpu()


def test_an_error_in_the_compiler_is_explained(monkeypatch):
    submit = background.submit
    monkeypatch.setattr(background, "submit", lambda graph, *rest: submit(None, *rest))
    training = Training("weft")
    with pytest.warns(UserWarning, match="could not compile"):
        training.run(6)
        assert torch_weft.wait_for_compiles()
    training.run(2)
    assert "stays interpreted: AttributeError" in str(torch_weft.explain())
    training.assert_as_on_the_cpu()


def test_a_compiler_that_cannot_start_is_explained(monkeypatch, tmp_path):
    monkeypatch.setattr(background_module.sys, "executable", str(tmp_path / "missing"))
    training = Training("weft")
    with pytest.warns(UserWarning, match="did not start"):
        training.run(6)
        assert torch_weft.wait_for_compiles()
    training.assert_as_on_the_cpu()


@pytest.mark.parametrize(("launches", "is_kept"), [([9.0] * 8, False), ([9.0, 9.0, 1.0], True)])
def test_a_program_that_loses_every_trial_is_dropped(launches, is_kept):
    order = policy.Order(policy.Timing(total=3.0, fastest=1.0), program=object())
    for seconds in launches:
        assert order.is_on_trial
        order.judge(seconds)
    assert (order.program is not None, order.is_on_trial) == (is_kept, False)


DURING_A_COMPILE = """
    import os, signal, sys, torch_weft
    from tests.core.test_background import started
    torch_weft.configure(background_compiles=True)
    training, compiler = started()
"""


@pytest.mark.parametrize(
    ("ending", "status"), [("pass", 0), ("os.kill(os.getpid(), signal.SIGINT)", -signal.SIGINT)]
)
def test_an_exit_does_not_wait_and_leaves_no_process(ending, status):
    source = f"{DURING_A_COMPILE}\n    print(compiler.pid, flush=True)\n    {ending}"
    result = run_python(source, check=False)
    assert result.returncode == status, result.stderr
    with pytest.raises(ProcessLookupError):
        os.kill(int(result.stdout), 0)


def test_a_compile_outlives_a_fork_and_an_interrupt():
    source = """
    if not (child := os.fork()):
        sys.exit(0)  # which runs the handlers for an exit
    assert os.waitpid(child, 0)[1] == 0

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        torch_weft.wait_for_compiles()
    except KeyboardInterrupt:
        print("interrupted")
    compiler.send_signal(signal.SIGCONT)
    assert torch_weft.wait_for_compiles()
    training.run(2)
    assert torch_weft.metrics().executions == 2
    training.assert_as_on_the_cpu()
    """
    assert run_python(DURING_A_COMPILE + source, timeout=120).stdout == "interrupted\n"


def test_a_loop_over_elements_gives_the_cpus_answer():
    def scatter(device):
        torch.manual_seed(0)
        source, index = torch.randn(6, 6, 8).to(device), torch.randint(8, (6, 6, 8)).to(device)
        result, counts = torch.zeros_like(source), torch.zeros_like(source)
        for i, j, k in torch.cartesian_prod(*map(torch.arange, source.shape)).tolist():
            result[i, j, k] = source[i, j, k]
            counts[i, j, index[i, j, k]] += 1
        return result.cpu(), counts.cpu()

    for _ in range(4):
        assert_same(scatter("weft"), scatter("cpu"))


def test_a_long_chain_of_tiny_writes_costs_too_much():
    with torch_weft.configure(mode="compiled"):
        x = torch.zeros(400).to("weft")
        kept = [torch.ones(()).to("weft") + 1 for _ in range(300)]
        for index, value in enumerate(kept):
            x[index] = value
        graph = torch_weft.runtime.session.session.pending_work().graph
        assert costs.compile_seconds(graph) == math.inf
        torch_weft.configure(mode="auto")
        assert x.sum().item() == 600
