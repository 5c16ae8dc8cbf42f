"""The native front: its build, and what it does without Python."""

import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_weft
from tests.helpers import ROOT, assert_matches_cpu, run_python
from torch_weft.diagnostics.sampling import Sampler
from torch_weft.native import build
from torch_weft.runtime.front import front
from torch_weft.runtime.options import options

needs_front = pytest.mark.skipif(front is None, reason="it is about the native front")


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Sets a shell script in the compiler's place. Gives a function that counts its runs."""

    def use(script):
        (path := tmp_path / "c++").write_text(f"#!/bin/sh\necho >> {tmp_path}/runs\n{script}\n")
        path.chmod(0o700)
        monkeypatch.setenv("CXX", str(path))
        return lambda: len((tmp_path / "runs").read_text())

    return use


WRITES_OUTPUT = 'for last; do :; done; sleep 0.2; echo built > "$last"'


def wait_until(is_there):
    deadline = time.monotonic() + 60
    while not is_there():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_two_builds_at_once_compile_once(compiler, tmp_path):
    runs = compiler(WRITES_OUTPUT)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(build.build, [tmp_path / "front"] * 2)
    assert (first, first.read_text(), runs()) == (second, "built\n", 1)
    assert not first.parent.stat().st_mode & 0o077


def test_loading_starts_a_build_and_does_not_wait(compiler, tmp_path):
    compiler(f"while [ ! -e {tmp_path}/go ]; do sleep 0.05; done; {WRITES_OUTPUT}")
    with pytest.raises(build.AbsentError, match="being built"):
        build.load(tmp_path / "front")
    (tmp_path / "go").touch()
    wait_until(lambda: list(tmp_path.glob("front/*.so")))


def test_a_failed_build_is_tried_again_only_when_asked(compiler, tmp_path):
    runs = compiler("echo no such header; exit 1")
    with pytest.raises(build.AbsentError, match="no such header"):
        build.build(tmp_path / "front")
    with pytest.raises(build.AbsentError, match="its build failed"):
        build.load(tmp_path / "front")
    assert runs() == 1
    compiler(WRITES_OUTPUT)
    assert build.build(tmp_path / "front").exists()


def test_a_folder_that_others_can_write_is_refused(tmp_path):
    tmp_path.chmod(0o777)
    with pytest.raises(build.AbsentError, match="other users can write"):
        build.load(tmp_path)


def test_without_a_compiler_a_job_works_and_is_told_why_it_is_slow(tmp_path):
    """Nor does a job that never compiles import JAX, whose import then disturbs no other thread."""
    source = """
        import sys, threading, time, torch, torch_weft
        from torch_weft.internals import lazy_jax
        model = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Dropout()).to("weft")
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(8):
            model(torch.arange(3).to("weft")).sum().backward()
            optimizer.step()
        torch.weft.synchronize(), torch.weft.memory_allocated(), model.cpu()
        assert "jax" not in sys.modules
        print(torch_weft.explain())

        threading.Thread(target=lazy_jax.load).start()
        while "jax.version" not in sys.modules:
            time.sleep(0.001)
        assert sys.modules["jax"].Array  # as libraries ask, though it is half made
        """
    settings = {"WEFT_NATIVE": "1", "WEFT_BACKGROUND_COMPILES": "1", "WEFT_PLATFORM": "cpu"}
    result = run_python(source, CXX="no-such-c++", WEFT_NATIVE_DIR=str(tmp_path), **settings)
    assert "there is no C++ compiler named no-such-c++" in " ".join(result.stdout.split())


def test_the_front_is_small():
    sources = [p for p in (ROOT / "src/torch_weft/native").iterdir() if p.suffix in (".h", ".cpp")]
    assert sum(len(path.read_text().splitlines()) for path in sources) <= 2000


def python_functions_run_by(work):
    """But for the sample that `explain()` needs, once in every 10 ms of calls."""
    names = set()

    def note(frame, event, _):
        if event == "call" and "torch_weft" in frame.f_code.co_filename:
            callers = (caller.f_code for caller, _ in traceback.walk_stack(frame))
            if Sampler.sample.__code__ not in callers:
                names.add(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return names


@needs_front
@pytest.mark.usefixtures("cpu_platform")
def test_direct_work_runs_no_python_at_any_shape():
    def work():
        for size in (3, 4, 5):
            x = torch.ones(size, 2).to("weft")
            (x.t() @ x[:, :1].add_(2)).softmax(0).view(-1).to(torch.float64).max(0)

    with torch_weft.configure(mode="direct"):
        assert not python_functions_run_by(work)
    assert torch_weft.metrics().interpreted_ops == torch_weft.metrics().ops == 15


@needs_front
def test_a_known_call_is_recorded_with_no_python(compiled):
    x = torch.ones(3).to("weft") + 0

    def work(number=3.0):
        return torch.add(x * number, x, alpha=number).max(0)

    work(2.0)
    assert not python_functions_run_by(work)
    assert work(5.0).values.item() == 10


def test_scalars_of_a_known_call_keep_their_types_defaults_and_limits(compiled):
    def program(device):
        x, small = torch.arange(3).to(device), torch.ones(2, dtype=torch.int8).to(device)
        results = [x.add(n, alpha=a) for _ in "ab" for n in (1, 2.5, True) for a in (1, 2)]
        results += [small.clone().fill_(n) for n in (1, 2, -128)]
        with pytest.raises(RuntimeError, match="overflow"):
            small.clone().fill_(300)
        return results

    assert_matches_cpu(program)


def test_values_that_python_has_never_seen_are_counted():
    with torch_weft.configure(mode="direct"):
        _kept = torch.ones(11, 17).to("weft") * 2
    assert [t.nbytes for t in torch_weft.live_tensors() if t.shape == (11, 17)] == [748]


def test_the_front_is_chosen_before_the_import():
    with pytest.raises(RuntimeError, match="WEFT_NATIVE"):
        torch_weft.configure(native=not options.native)


@pytest.mark.parametrize("invert", [False, True])
def test_membership_among_many_integers_is_the_cpus(invert):
    extreme = torch.iinfo(torch.int64)
    elements = torch.cat([torch.arange(-3000, 3000), torch.tensor([extreme.min, extreme.max])])
    for candidates in ([5], [-3000, 7, 7, 2999], [extreme.min], [extreme.max], [0, 10**9], []):
        candidates = torch.tensor(candidates, dtype=torch.long)
        for x in (elements, elements.view(2, -1), elements.view(2, -1).T):
            expected = torch.isin(x, candidates, invert=invert)
            with torch_weft.configure(mode="direct"):
                actual = torch.isin(x.to("weft"), candidates.to("weft"), invert=invert)
            assert torch.equal(actual.cpu(), expected) and actual.stride() == expected.stride()
