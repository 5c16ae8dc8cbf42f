"""The public functions."""

import dataclasses

import jax
import pytest
import torch

import torch_weft
from tests.helpers import assert_same
from torch_weft.runtime.options import from_environment, options

pytestmark = pytest.mark.usefixtures("by_counts")


def test_hlo_shows_what_is_pending_and_runs_nothing(compiled):
    x = torch.ones(4).to("weft")
    wanted, _unrelated = x.tanh(), x.cos()
    text = torch_weft.hlo(wanted)
    assert "stablehlo.tanh" in text
    assert "stablehlo.cosine" not in text
    assert "tanh" in torch_weft.hlo(wanted, optimized=True)
    assert torch_weft.metrics().executions == 0
    with pytest.raises(TypeError, match="one on cpu"):
        torch_weft.hlo(torch.ones(1))


def test_pending_graph(compiled):
    x = torch.ones(2, 3).to("weft")
    x.mul_(2.5)
    y = x[1].sum()
    lines = torch_weft.pending_graph(y).splitlines()
    assert lines[:2] == [
        "%0: float32[2, 3] = input()",
        "%1: float32[2, 3] = aten.mul_.Tensor(%0, 2.5)",
    ]
    assert lines[-2:] == ["%3: float32[] = aten.sum.default(%2)", "return %3"]


def test_live_tensors(compiled):
    def held():
        return [
            (t.dtype, t.nbytes, t.pending) for t in torch_weft.live_tensors() if t.shape == (7, 13)
        ]

    x = torch.ones(7, 13, device="weft")
    assert held() == [(torch.float32, 364, True)]
    torch_weft.sync()
    assert held() == [(torch.float32, 364, False)]
    del x
    assert held() == []


def test_trees_move_with_one_cut(compiled):
    tree = {"a": [torch.ones(2), 3], "b": (torch.arange(6).view(2, 3).t(),)}
    moved = torch_weft.to_device(tree)
    assert moved["b"][0].device.type == "weft"
    back = torch_weft.to_host([moved, moved["a"][0] + 1, moved["a"][0] + 2])
    assert_same(back, [tree, tree["a"][0] + 1, tree["a"][0] + 2])
    assert back[1].is_cpu
    assert (torch_weft.metrics().executions, torch_weft.metrics().host_reads) == (1, 1)


def test_metrics_are_frozen_and_reset(compiled):
    (torch.ones(2).to("weft") + 1).cpu()
    before = torch_weft.metrics()
    torch_weft.reset_metrics()
    assert (before.ops, before.compiles, torch_weft.metrics().ops) == (1, 1, 0)
    assert before.compile_seconds > 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        before.ops = 0


def test_configure_restores_and_validates():
    with torch_weft.configure(strict=True, max_programs=3):
        assert (options.strict, options.max_programs) == (True, 3)
    assert not options.strict
    for bad, error, message in [
        ({"strict": True, "mdoe": "auto"}, TypeError, "unknown weft option 'mdoe'"),
        ({"mode": "fast"}, ValueError, "one of auto, compiled, direct, eager"),
        ({"strict": "yes"}, TypeError, "of type bool"),
        ({"max_in_flight": 0}, ValueError, "at least 1"),
    ]:
        with pytest.raises(error, match=message):
            torch_weft.configure(**bad)
    assert not options.strict


def test_options_from_the_environment():
    found = from_environment({"WEFT_STRICT": "True", "WEFT_MAX_PROGRAMS": "7", "HOME": "x"})
    assert (found.strict, found.max_programs) == (True, 7)
    with pytest.raises(TypeError, match="WEFT_STRCT"):
        from_environment({"WEFT_STRCT": "1"})


def test_missing_platform_says_what_to_install(monkeypatch):
    def missing(backend=None, **_):
        raise RuntimeError(f"Unknown backend {backend}")

    torch.ones(1, device="weft").cpu()
    monkeypatch.setattr(jax, "local_devices", missing)
    with pytest.raises(RuntimeError, match=r"pip install 'torch-weft\[tpu\]'"):
        torch_weft.configure(platform="tpu")


def test_explain_names_the_line_and_the_change(compiled):
    for size, scale in [(2, 1.5), (2, 2.5), (3, 2.5)]:
        (torch.ones(size).to("weft") * scale).cpu()
    events = torch_weft.explain().events
    assert {event.site.rpartition(":")[0] for event in events} == {__file__}
    _, scalar, shape = [event.reason for event in events if event.kind == "compile"]
    assert "aten.mul.Tensor changed from 1.5 to 2.5" in scalar
    assert "input 0, first read by aten.mul.Tensor, changed from float32[2] to float32[3]" in shape
    assert "a value was read on the host (3 times)" in str(torch_weft.explain())


def test_one_warning_when_a_loop_keeps_compiling(compiled):
    with (
        torch_weft.configure(bounded_sizes=False),
        pytest.warns(torch_weft.RecompileWarning, match="changed from float32") as caught,
    ):
        for size in range(1, 20):
            (torch.ones(size).to("weft") + 1).cpu()
    assert len(caught) == 1
