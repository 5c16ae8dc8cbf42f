"""The compiler as a whole: it is pure, it shows its work, and its tuning can be switched off."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torch_weft
from tests.compiler.listings import recorded
from tests.helpers import assert_matches_cpu
from torch_weft.compiler import ir, pipeline
from torch_weft.compiler.passes import tuning
from torch_weft.diagnostics.inspection import Inspector
from torch_weft.graph.checker import MalformedGraphError
from torch_weft.platforms import CPU, CUDA, TPU, tuning_names
from torch_weft.scheduling.session import session

SHAPES = (2, 4, 6, 6), (4, 1, 3, 3), (64, 5)


def training_step(images, kernel, weight):
    kernel.requires_grad_(), weight.requires_grad_()
    features = F.conv2d(images, kernel * 0.1, groups=4).relu().flatten(1)
    loss = F.cross_entropy(features @ weight, torch.arange(2, device=images.device))
    return loss.detach(), *torch.autograd.grad(loss, (kernel, weight))


def test_two_threads_compile_one_graph_at_once_while_the_device_is_busy():
    graph, scalars = recorded(training_step, *SHAPES)
    target, both_inside = CPU.target(), threading.Barrier(2, timeout=120)

    def meet(stage, before, after):
        if stage == "primitives":
            both_inside.wait()

    with session.lock, ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(pipeline.compile, graph, scalars, target, observe=meet) for _ in "ab"]
        executables = [job.result(timeout=240).executable for job in jobs]
    expected = training_step(*map(torch.ones, SHAPES))
    inputs = [np.ones(graph.layout(slot).shape, np.float32) for slot in graph.input_slots()]
    for executable in executables:
        with jax.enable_x64(True):
            *outputs, _ = executable(*inputs)
        found = {x.shape: torch.tensor(np.asarray(x)) for x in outputs}
        torch.testing.assert_close([found[x.shape] for x in expected], list(expected))


@pytest.mark.parametrize("platform", [CPU, CUDA, TPU], ids=lambda platform: platform.name)
def test_lowering_for_a_platform_that_is_absent(platform):
    graph, scalars = recorded(training_step, *SHAPES)
    text = pipeline.lower(graph, scalars, platform.target(), observe=Inspector())[0].as_text()
    # Only the CPU has a form of its own for depthwise convolution.
    assert ("stablehlo.convolution" in text) == (platform is not CPU)


def test_a_program_depends_on_its_target_and_not_on_the_settings_of_the_moment():
    graph, scalars = recorded(lambda x: x > 0.5, (3,), dtype=torch.int64)
    target = CPU.target()
    before = pipeline.lower(graph, scalars, target)[0].as_text()
    torch.set_default_dtype(torch.float64)
    try:
        assert pipeline.lower(graph, scalars, target)[0].as_text() == before
        assert pipeline.lower(graph, scalars, CPU.target())[0].as_text() != before
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda f: {"nodes": f.nodes[1:]}, "reads a value before it is defined"),
        (lambda f: {"nodes": f.nodes + f.nodes[:1]}, "defines a value again"),
        (lambda f: {"outputs": f.inputs}, "the types of the outputs have changed"),
        (lambda f: {"nodes": (dataclasses.replace(f.nodes[1], operands=f.inputs),)}, "operands"),
    ],
)
def test_the_verifier_names_a_faulty_pass(damage, complaint):
    @tuning
    def careless(function: ir.Function):
        return dataclasses.replace(function, **damage(function))

    graph, scalars = recorded(lambda x: x.sum(0).sum(), (2, 3))
    target = dataclasses.replace(CPU.target(), passes=(careless,))
    with pytest.raises(MalformedGraphError, match=f"after careless, .*{complaint}"):
        pipeline.lower(graph, scalars, target, observe=Inspector())


def stages_of(folder):
    [program] = folder.iterdir()
    return {path.name[3:]: path.read_text() for path in sorted(program.iterdir())}


def test_the_dump_has_each_stage_that_changed_the_program(compiled, tmp_path):
    with torch_weft.configure(dump=tmp_path / "new"):
        assert_matches_cpu(lambda device: 1 - torch.ones(3).to(device) * 0.5)
    stages = stages_of(tmp_path / "new")
    assert [*stages][:3] == ["recorded.txt", "opaque_operands.txt", "primitives.txt"]
    assert "opaque(%1)" in stages["opaque_operands.txt"]
    assert stages["optimized.hlo"].startswith("HloModule")


def test_a_dump_that_cannot_be_written_loses_no_result(compiled, tmp_path):
    (tmp_path / "file").touch()
    with torch_weft.configure(dump=tmp_path / "file"), pytest.warns(match="cannot dump"):
        assert_matches_cpu(lambda device: torch.ones(3).to(device) * 0.5)


@pytest.mark.parametrize("names", ["all", "depthwise_convolution, cross_entropy_gradient"])
def test_tuning_is_switched_off_by_name(names, compiled, tmp_path):
    inputs = [torch.randn(shape) for shape in SHAPES]
    with torch_weft.configure(disabled_passes=names, dump=tmp_path):
        assert_matches_cpu(lambda device: training_step(*(x.detach().to(device) for x in inputs)))
    stages = stages_of(tmp_path)
    assert "conv_general_dilated" in stages["primitives.txt"]
    assert "cross_entropy_gradient.txt" not in stages
    assert "opaque_terms.txt" in stages
    assert ("channels_last.txt" in stages) == (names != "all")


@pytest.mark.parametrize("name", ["rounded_products", "chanels_last"])
def test_only_tuning_can_be_switched_off(name):
    with pytest.raises(ValueError, match=f"names {name}, but .*{', '.join(tuning_names())}"):
        torch_weft.configure(disabled_passes=f"joined_products,{name}")
