import pytest
import torch

from tests.chains.chain import Chain, Input, Step
from tests.chains.generator import generate
from tests.chains.judge import judge
from tests.chains.rounding import Undefined
from tests.chains.tensors import DTYPES
from tests.helpers import run_python

pytestmark = pytest.mark.usefixtures("by_counts")


def chain_of(*expressions, values="R", shape=(64, 64), dtype=torch.float32):
    steps = tuple(Step(f"v{place}", code) for place, code in enumerate(expressions))
    return Chain((Input("x0", shape, dtype, values, 0),), steps, (steps[-1].name,))


def verdict(right, other, **input):
    fault = judge(chain_of(right, **input), chain_of(other, **input).run())
    return fault and fault.kind


@pytest.mark.parametrize("count", [20, pytest.param(120, marks=pytest.mark.slow)])
def test_seeded_chains(count):
    source = "from tests.chains.__main__ import main; main()"
    result = run_python(source, "--chains", count, "--no-shrink", timeout=900)
    assert result.stdout.endswith(f"{count} passed, 0 failed\n")


@pytest.mark.parametrize("kernels", ["aten", pytest.param("xla", marks=pytest.mark.slow)])
def test_seeded_chains_below_a_bound(kernels):
    source = "from tests.chains.__main__ import main; main()"
    result = run_python(source, "--chains", 60, "--vary-sizes", kernels, "--no-shrink", timeout=900)
    *_, padded, verdict = result.stdout.splitlines()
    assert int(padded.split()[0]) >= 30 and verdict == "60 passed, 0 failed"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_seed_names_one_chain_and_chains_vary():
    chains = [generate(seed) for seed in range(150)]
    assert chains[:20] == [generate(seed) for seed in range(20)]
    inputs = [x for chain in chains for x in chain.inputs]
    assert {len(x.shape) for x in inputs} >= set(range(9))
    assert {x.dtype for x in inputs} == set(DTYPES)
    lengths = [len(chain.steps) for chain in chains]
    assert (min(lengths), max(lengths)) == (2, 12)
    assert {bool(chain.cotangent) for chain in chains} == {False, True}


@pytest.mark.parametrize(
    ("right", "other", "input"),
    [
        ("x0.sum(0)", "sum(x0.flip(0))", {}),
        ("x0.sum(0)", "sum(x0.flip(0))", {"dtype": torch.float64, "values": "R / 3"}),
        ("x0.mean(0) > 0.1", "sum(x0) / 64 > 0.1", {"values": "R * 0 + 0.1"}),
        ("x0 * 1e-10", "x0 * 0", {"values": "R * 1e-30"}),
        ("1 / (x0 * 0)", "1 / (x0 * 0).abs()", {}),
        ("x0 * 0.3 + x0.T", "(x0.double() * 0.3 + x0.T).float()", {}),
    ],
)
def test_the_judge_accepts_other_rounding(right, other, input):
    assert not torch.equal(*(chain_of(code, **input).run()[0] for code in (right, other)))
    assert verdict(right, other, **input) is None


@pytest.mark.parametrize(
    ("right", "other", "kind"),
    [
        ("x0.sum(0)", "x0[1:].sum(0)", "value"),
        ("x0.exp()", "x0.exp() * 1.00001", "value"),
        ("(x0 * 9).exp()", "(x0 * 9).exp() + 1e-9", "value"),
        ("x0 * x0 - x0 * x0", "(x0.double() * x0 - x0 * x0).float()", "value"),
        ("x0.log()", "x0.log().nan_to_num()", "value"),
        ("(x0 * 1e11).softmax(0)", "(x0 * 1e11).softmax(0).where(x0 > -3, nan)", "nan"),
        ("x0.argmax(0)", "x0[:-1].argmax(0)", "integer"),
        ("x0 + 1", "x0.double() + 1", "layout"),
    ],
)
def test_the_judge_refuses_small_faults(right, other, kind):
    assert verdict(right, other) == kind


def test_the_judge_passes_no_verdict_on_what_is_undefined():
    with pytest.raises(Undefined):
        verdict("(x0 * 1e30).int()", "x0.int()")


def test_a_crash_is_traced_to_its_chain_and_a_fault_is_shrunk():
    source = """
        from tests.chains.shrinker import shrink
        from tests.chains.test_chains import chain_of
        from tests.chains.worker import Worker

        options = {"mode": "eager"}
        worker = Worker(options)
        good = chain_of("x0 + 1")
        fatal = chain_of("x0 + 1 if device == 'cpu' else __import__('os').abort()")
        faulty_step = "v1 + (device != 'cpu' and len(v1) > 32)"
        wrong = chain_of("x0.sin()", "v0 * 2", faulty_step, "v2.exp()", shape=(100, 7))
        faults = worker.faults([good, fatal, good, wrong])
        print([fault and fault.kind for fault in faults])
        small, fault = shrink(wrong, faults[-1], worker)
        worker.stop()
        print(len(small.steps), [x.shape for x in small.inputs])
        try:
            exec(small.reproducer(options, fault.tolerance), {})
        except AssertionError:
            print("reproduced")
    """
    lines = run_python(source).stdout.splitlines()
    assert lines == ["[None, 'crash', None, 'value']", "1 [(33,)]", "reproduced"]
