"""What every operator gets without asking: the CPU's errors and layouts, in-place and `out=`."""

import pytest
import torch
import torch.nn.functional as F

import torch_weft
from tests.helpers import assert_matches_cpu
from torch_weft.dispatch import inference
from torch_weft.dispatch.probing import Question

pytestmark = pytest.mark.usefixtures("compiled")
SMALL, LARGE = 6, 300  # the sides of a square


def square(n, device, dtype=torch.float32):
    return torch.ones(n, n, dtype=dtype, device=device)


def shifted_out(n, device):
    memory = torch.ones(n * n + 1, device=device)
    torch.neg(memory[1:], out=memory[:-1])


def out_is_source(n, device):
    x = square(n, device)
    torch.gather(x, 0, square(n, device, torch.int64), out=x)


WRONG_CALLS = {
    "mixed mm": lambda n, d: square(n, d) @ square(n, d, torch.float64),
    "mismatched mm": lambda n, d: square(n, d) @ square(n + 1, d),
    "integer softmax": lambda n, d: square(n, d, torch.int64).softmax(0),
    "float and": lambda n, d: square(n, d) & square(n, d),
    "bool minus": lambda n, d: -square(n, d, torch.bool),
    "float index": lambda n, d: square(n, d).index_select(0, torch.ones(2, device=d)),
    "no such dim": lambda n, d: square(n, d).sum(2),
    "repeated dim": lambda n, d: square(n, d).amax((0, 0)),
    "k too large": lambda n, d: square(n, d).topk(n + 1),
    "narrowing in place": lambda n, d: square(n, d, torch.int64).add_(0.5),
    "narrowing out": lambda n, d: torch.sin(square(n, d), out=square(n, d, torch.int64)),
    "growing in place": lambda n, d: square(n, d)[0].mul_(square(n, d)),
    "broadcast destination": lambda n, d: square(n, d)[:1].expand(n, n).add_(1),
    "shifted out": shifted_out,
    "out is source": out_is_source,
}


@pytest.mark.parametrize("n", [SMALL, LARGE])
@pytest.mark.parametrize("name", WRONG_CALLS)
def test_wrong_call_raises_what_the_cpu_raises(name, n):
    with pytest.raises(Exception) as on_cpu:
        WRONG_CALLS[name](n, "cpu")
    with pytest.raises(Exception) as on_weft:
        WRONG_CALLS[name](n, "weft")
    assert on_weft.type is on_cpu.type, on_weft.value


def test_dtype_errors_do_not_need_the_true_size():
    huge = torch.empty(1 << 15, 1 << 15, device="weft")
    with pytest.raises(RuntimeError, match="dtype"):
        huge @ torch.empty_like(huge, dtype=torch.float64)


def image(n, device):
    return torch.ones(2, 3, n, n, device=device).contiguous(memory_format=torch.channels_last)


RIGHT_CALLS = {
    "transposed": lambda n, d: square(n, d).t().exp(),
    "sort": lambda n, d: square(n, d).t().sort(0),
    "mvlgamma": lambda n, d: square(n, d).t().mvlgamma(1),
    "pooling": lambda n, d: F.max_pool2d(image(n, d), 2, return_indices=True),
    "convolution": lambda n, d: F.conv2d(image(n, d), torch.ones(4, 3, 3, 3, device=d)),
    "layer norm": lambda n, d: torch.native_layer_norm(square(n, d).bfloat16(), [n], None, None, 1),
    "glu": lambda n, d: F.glu(square(n, d)),
    "same out": lambda n, d: torch.add(x := square(n, d), x, out=x),
}


@pytest.mark.parametrize("n", [SMALL, LARGE])
@pytest.mark.parametrize("name", RIGHT_CALLS)
def test_results_have_the_layouts_of_the_cpu(name, n, monkeypatch):
    def layouts(device):
        results = RIGHT_CALLS[name](n, device)
        results = results if isinstance(results, tuple) else (results,)
        return [(t.shape, t.stride(), t.dtype) for t in results]

    def ask_cpu(question, ask=Question.ask_cpu):
        assert question.elements <= inference.MAX_PROBE_ELEMENTS, "a right call ran at true size"
        return ask(question)

    monkeypatch.setattr(Question, "ask_cpu", ask_cpu)
    assert layouts("weft") == layouts("cpu")


def test_out_is_resized_with_a_warning_unless_it_is_empty():
    x, out = torch.ones(3, device="weft"), torch.ones(2, device="weft")
    with pytest.warns(UserWarning, match="was resized"):
        assert torch.neg(x, out=out) is out
    assert out.tolist() == [-1, -1, -1]


def test_out_converts_and_supplies_a_dtype():
    def program(device):
        x = torch.tensor([100, 100], dtype=torch.int8, device=device)
        wide = [torch.empty(0, dtype=torch.float64, device=device) for _ in range(3)]
        return (
            torch.add(x, x, out=wide[0]),
            torch.cumsum(x, 0, out=wide[1]),
            torch.arange(3, out=wide[2]),
        )

    assert_matches_cpu(program)


def test_writes_bump_the_version_counter():
    x = torch.ones(3, device="weft")
    for write in (x.sin_, lambda: torch.cos(x, out=x), lambda: torch._foreach_add_([x], 1)):
        before = x._version
        write()
        assert x._version > before


def test_asking_the_cpu_draws_none_of_its_random_numbers():
    state = torch.get_rng_state()
    torch.multinomial(square(SMALL, "weft"), 2)
    torch.randperm(5, device="weft")
    assert torch.equal(torch.get_rng_state(), state)


def test_fallback_is_counted_or_refused():
    x = torch.ones(3, device="weft")
    with pytest.raises(torch_weft.FallbackError, match="_foobar"):
        torch.ops.aten._foobar(x)
    with torch_weft.configure(strict=False):
        assert torch.ops.aten._foobar(x).device == x.device
    assert torch_weft.metrics().fallbacks == {"aten._foobar.default": 1}
