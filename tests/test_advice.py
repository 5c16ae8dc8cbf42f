"""`explain()` finds why a program is slow, and at which of the user's lines."""

import linecache
import re
import sysconfig
import time
import warnings

import pytest
import torch

import torch_weft
from benchmarks import slow_programs
from tests.helpers import run_python
from torch_weft.diagnostics import costs, timing
from torch_weft.diagnostics.meter import Kind, Meter
from torch_weft.diagnostics.timing import Activity, timed
from torch_weft.runtime.front import front
from torch_weft.scheduling.scheduler import scheduler

needs_front = pytest.mark.skipif(not front, reason="the missing front would be the first cause")
# The steps, and words of the problem and of the remedy. Each cause leads the next several times
# over, and is sampled dozens of times, so the machine's load does not change the order.
SLOW = {
    "reads": (800, "read on the host every few operators", "torch.where"),
    "shapes": (300, "operators change from step to step", "whole tensor"),
    "fallback": (1500, "_fake_quantize_learnable_per_tensor_affine", "other operators"),
    "uncaptured": (200, "read on the host keeps changing", "read it outside"),
    "tiny": (500, "one at a time", "@torch_weft.compile"),
    "copies": (1500, "copied between the CPU and the device", "once, before the loop"),
}


def first_item(report):
    """The source of the line that it names, and its text."""
    path, line, text = re.search(r"\n1\. .*? at (\S+):(\d+)(.*?)\n(?=\S|\n)", report, re.S).groups()
    return linecache.getline(path, int(line)), " ".join(text.split())


@needs_front
@pytest.mark.parametrize("name", SLOW)
@pytest.mark.filterwarnings("ignore::torch_weft.UncapturedWarning")
def test_the_first_item_has_the_cause_and_the_users_line(name):
    steps, problem, remedy = SLOW[name]
    getattr(slow_programs, name)(steps)
    report = str(torch_weft.explain())
    source, text = first_item(report + "\n\n")
    assert "# the cause" in source and problem in text and remedy in text, report


def test_the_first_item_is_a_missing_front():
    source = """
        import torch_weft
        from benchmarks.slow_programs import no_front
        no_front(40)
        print(torch_weft.explain(), end="\\n\\n")
        """
    line, text = first_item(run_python(source, WEFT_NATIVE="0").stdout)
    assert "# the cause" in line and "native front" in text and "--build" in text


@pytest.mark.parametrize("name", SLOW)
@pytest.mark.filterwarnings("ignore::torch_weft.UncapturedWarning")
def test_mending_a_program_keeps_its_result(name):
    results = []
    for is_mended in (False, True):
        torch.manual_seed(0)
        results.append(getattr(slow_programs, name)(3, is_mended))
    assert results[1] == pytest.approx(results[0], rel=1e-4)


def test_the_line_is_the_users_and_not_a_librarys():
    library = {}
    source = "def forward(x):\n    for _ in range(20000): x = x * 1.0\n    return x.sum().item()"
    exec(compile(source, sysconfig.get_path("purelib") + "/library.py", "exec"), library)
    library["forward"](torch.ones(4, device="weft"))
    [site] = torch_weft.explain().findings[0].sites
    path, _, line = site.rpartition(":")
    assert 'library["forward"]' in linecache.getline(path, int(line))


def test_both_recordings_after_a_change_are_put_down_to_that_change():
    settings = {"scale": 2}
    step, x = torch_weft.compile(lambda x: x * settings["scale"]), torch.ones(2).to("weft")
    for settings["scale"] in (2, 2, 2, 2, 3, 3, 3):
        step(x)
    [problem] = [f.problem for f in torch_weft.explain().findings if "recorded" in f.problem]
    assert "scale" in problem


@pytest.mark.parametrize(("count", "is_a_fault"), [(6, False), (16, True)])
def test_a_few_shapes_are_no_fault(count, is_a_fault):
    step = torch_weft.compile(torch.tanh)
    for size in sorted([*range(1, count + 1)] * 5):
        step(torch.ones(size).to("weft"))
    assert any("change in shape" in f.problem for f in torch_weft.explain().findings) == is_a_fault


def test_generate_gets_advice_of_its_own():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8)).eval().to("weft")
    model.generate(torch.tensor([[1, 2]]).to("weft"), min_new_tokens=6, max_new_tokens=6)
    first = torch_weft.explain().findings[0]
    assert "wait_for_compiles" in first.remedy and first.sites[0].startswith(__file__)


def test_a_read_after_each_replay_is_no_fault():
    step, x = torch_weft.compile(torch.tanh), torch.ones(2).to("weft")
    for number in range(2000):
        if number == 4:
            torch_weft.reset_metrics()
        step(x).sum().item()
    assert not any("read on the host" in f.problem for f in torch_weft.explain().findings)


def test_moving_a_model_is_no_fault():
    torch.nn.Embedding(1 << 15, 512).to("weft")
    explanation = torch_weft.explain()
    assert explanation.seconds["copying"] and not explanation.findings


def test_the_time_goes_to_the_speed_that_ran(by_counts):
    def spent_on(work):
        torch_weft.reset_metrics()
        work().sum().item()
        seconds = torch_weft.explain().seconds
        return {name for name, value in seconds.items() if value} - {"elsewhere", "copying"}

    x, step = torch.ones(4).to("weft"), torch_weft.compile(torch.tanh)
    assert spent_on(x.exp) == {"direct"}
    with torch_weft.configure(mode="compiled"):
        assert spent_on(x.exp) - {"direct"} == {"compiled", "compiling", "waiting"}
    for _ in range(4):
        step(x).sum().item()
    assert {"replayed", "waiting"} <= spent_on(lambda: step(x))
    assert str(torch_weft.explain()).startswith("Where ")


def test_no_second_counts_towards_two_activities(monkeypatch):
    monkeypatch.setattr(timing, "perf_counter", iter([0.0, 1.0, 4.0, 6.0]).__next__)
    with timed(Activity.LAUNCHING), timed(Activity.WAITING):
        pass
    monkeypatch.undo()
    assert timing.seconds[Activity.WAITING] == pytest.approx(3)
    assert timing.seconds[Activity.LAUNCHING] == pytest.approx(3)


@pytest.mark.parametrize("meter", [Meter(), *([front.meter] if front else [])], ids=type)
def test_a_meter_asks_for_a_sample_every_ten_milliseconds(meter):
    meter.note(Kind.COPY, 1.0)
    calls, seconds, _ = meter.read()[Kind.COPY]
    assert [meter.note(Kind.COPY, 0.004) for _ in range(6)] == [False, False, True] * 2
    assert meter.read()[Kind.COPY][:2] == pytest.approx((calls + 6, seconds + 0.024))


def test_any_module_can_add_a_cause_and_a_reset_forgets_it():
    cause = costs.Cause("Something is slow.", "Do otherwise.")
    costs.charge(cause, 2.0, "a.py:1")
    costs.charge(cause, 3.0, "a.py:2")
    assert "1. About 5.00 s, at a.py:2 and 1 more line\n" in str(torch_weft.explain())
    torch_weft.reset_metrics()
    assert torch_weft.explain().findings == []


def test_it_says_why_a_graph_has_no_program_and_when_one_pays():
    x = torch.ones(8).to("weft")
    for _ in range(8):
        (x * 2).tanh().sum().item()
    [record] = [record for record in scheduler.records() if record.runs > 1]
    record.seconds = 0.01
    [graph] = torch_weft.explain().graphs
    assert graph.site.startswith(__file__)
    assert re.search(r"cost about [\d.]+ s, and would pay for itself over \d+ s", graph.reason)
    record.seconds = 1000.0
    scheduler.budget.spent = 1000.0
    assert "share of the job's time" in torch_weft.explain().graphs[0].reason
    torch_weft.wait_for_compiles()
    assert torch_weft.explain().graphs == []


@pytest.mark.parametrize(
    ("body", "remedy"),
    [
        (lambda x: x * x.tolist()[0], "read it outside"),
        (lambda x: x * time.time(), "Do that outside"),
        (lambda x: x + torch.rand(()).item(), "draw outside"),
    ],
)
def test_the_warning_of_an_uncaptured_step_names_its_remedy(body, remedy):
    step, x = torch_weft.compile(body), torch.ones(2).to("weft")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(12):
            step(x)
    [warning] = caught
    assert remedy in str(warning.message)
