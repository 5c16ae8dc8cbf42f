"""One program for a range of sizes: when it is made, and that nobody can tell it from the CPU."""

import random

import pytest
import torch
import torch.nn.functional as F

import torch_weft
from tests.helpers import assert_same
from tests.sizes.padding import poisoned_padding
from torch_weft.scheduling import families
from torch_weft.scheduling.scheduler import scheduler
from torch_weft.sizes.symbols import Size, divided_up, round_up

LENGTHS = [17, 21, 19, 30, 18, 25, 32, 23]


def centered(x):
    return (x - x.mean(1, keepdim=True)).softmax(1)


def run_lengths(function, lengths=LENGTHS, batch=3):
    for length in lengths:
        x = torch.randn(batch, length, 4)
        assert_same(function(x.to("weft")), function(x))


def compiles():
    return torch_weft.metrics().compiles + torch_weft.metrics().disk_hits


def test_bounds_leave_at_most_a_third_of_a_long_axis_empty():
    assert sorted(set(map(round_up, range(2, 200)))) == [8, 16, 32, 48, 64, 96, 128, 192, 256]
    assert all(size <= round_up(size) < 1.5 * size for size in range(32, 5000))


def test_a_reshape_keeps_the_factors_of_a_merged_axis():
    length = Size(1, (0,))
    assert divided_up((8, 12 * length), [8 * length, 12]) == [(8, length), (12,)]
    assert divided_up((8, length), [2, 4 * length]) == [(2,), (4, length)]
    assert divided_up((8 * length,), [8, length]) is None


def test_lengths_within_a_bound_share_a_program(compiled):
    run_lengths(centered, LENGTHS[:3])
    assert compiles() == 3  # two for their own sizes, and then the padded one
    run_lengths(centered, LENGTHS[3:])
    assert compiles() == 3
    run_lengths(centered, [33, 48, 40])
    assert compiles() == 4


def test_it_can_be_switched_off(compiled):
    with torch_weft.configure(bounded_sizes=False):
        run_lengths(centered, LENGTHS[:5])
    assert compiles() == 5


def test_a_size_that_stays_gets_a_program_of_its_own(compiled):
    run_lengths(centered, [*LENGTHS[:3], *[20] * 15])
    assert compiles() == 3
    run_lengths(centered, [20] * 3)
    assert compiles() == 4


def test_sizes_that_are_all_bounds_already_are_left_as_they_are():
    with poisoned_padding(compiles=False) as seen:
        run_lengths(centered, [16, 32, 64, 128, 64])
        assert not seen.graphs
        run_lengths(centered, [50, 64])
        assert len(seen.graphs) == 2


def test_denormals_stay_on_the_way_to_a_logarithm(compiled):
    def program(x):
        p = (x.tanh() - 90).exp()
        return p.flip(1).log(), p.mean(1).log(), (p @ torch.ones(4, 2).to(x.device)).log(), p

    for length in LENGTHS[:4]:
        x = torch.randn(3, length, 4)
        found, expected = torch_weft.to_host(program(x.to("weft"))), program(x)
        assert_same(found, expected, rtol=1e-4, atol=0)
    assert compiles() == 3


def test_a_size_that_begins_to_vary_later_joins_in(compiled):
    run_lengths(centered, LENGTHS[:4])
    for batch in (5, 6, 7, 4):
        run_lengths(centered, LENGTHS[:2], batch)
    assert compiles() == 4


def test_a_number_that_follows_the_length_costs_no_second_compile(compiled):
    run_lengths(lambda x: x.sum(1) / x.shape[1] ** 0.5)
    assert compiles() == 3


def test_batches_sliced_from_one_tensor_share_a_program(compiled):
    data = torch.randn(200, 40, 4)
    stored = data.to("weft")
    for start, length in zip(range(0, 200, 25), LENGTHS, strict=True):
        place = slice(start, start + 25), slice(40 - length, None)
        assert_same(centered(stored[place]), centered(data[place]))
    assert compiles() == 3


def test_programs_of_single_operators_are_shared_too():
    with torch_weft.configure(interpreter="xla", strict=True):
        run_lengths(lambda x: (x * 2).sum(1), LENGTHS[:3])
        before = compiles()
        run_lengths(lambda x: (x * 2).sum(1), LENGTHS[3:])
    assert compiles() == before


def test_a_padded_result_serves_every_kind_of_reader(compiled):
    run_lengths(centered, LENGTHS[:3])
    x = torch.randn(3, 20, 4)
    results = [centered(x.to("weft")) for _ in range(3)][-1:]
    torch_weft.synchronize()
    for mode in ("compiled", "direct", "auto"):
        result = centered(x.to("weft"))
        torch_weft.synchronize()
        with torch_weft.configure(mode=mode):
            results.append(result.add_(1).sub_(1).cpu())
    assert_same(results, [centered(x)] * 4)


def test_an_operator_with_no_declared_axes_ends_the_padded_part(compiled):
    def program(x):
        return centered(centered(x).median(1, keepdim=True).values * x)

    run_lengths(program, LENGTHS[:6])
    before = compiles()
    run_lengths(program, LENGTHS[6:])
    assert compiles() == before + 2  # that operator alone, at each length
    [finding] = [f for f in torch_weft.explain().findings if "padded part" in f.problem]
    assert "aten.median.dim" in finding.problem


def test_views_pass_between_padded_parts_and_what_ends_them():
    def program(x):
        windows = (x * 2)[:, 1:].mT.unfold(2, 3, 2).sum(3)
        return windows[1:, ::2].mT.median(2).values.expand(2, -1, -1).softmax(2)

    with poisoned_padding(compiles=False) as seen:
        run_lengths(program)
    assert seen.graphs


def test_state_that_is_updated_in_place_is_not_padded():
    with poisoned_padding(compiles=False) as seen:
        for length in LENGTHS:
            state = torch.ones(length).to("weft")
            assert state.mul_(2).sum().item() == 2 * length
    assert not seen.graphs


@pytest.mark.parametrize(
    "read",
    [
        lambda x, index: x[index],
        lambda x, index: x[-1 - index],
        lambda x, index: x.index_select(0, index),
        lambda x, index: x.index_add(0, index, x),
        lambda x, index: F.cross_entropy(x @ x.T, index),
    ],
)
def test_an_index_into_the_padding_is_an_error(read):
    def program(length, excess, device):
        x = torch.arange(length * 2.0).view(-1, 2).to(device) / 40
        # Through floats, so that the host cannot tell at the call.
        index = (torch.arange(length).to(device) + (x[0, 0].cos() * excess)).long()
        return read(x, index).cpu()

    with poisoned_padding(compiles=False) as seen:
        for length in LENGTHS[:4]:
            assert_same(program(length, 0, "weft"), program(length, 0, "cpu"))
        assert len(seen.graphs) == 2
        with pytest.raises((IndexError, RuntimeError)) as expected:
            program(20, 1, "cpu")
        with pytest.raises(expected.type) as raised:
            program(20, 1, "weft")
        assert str(expected.value) in str(raised.value) and len(seen.graphs) == 3


def test_random_numbers_are_those_of_the_true_shapes(compiled):
    def draws():
        torch.manual_seed(0)
        return [
            (F.dropout(torch.randn(3, n, n, device="weft").mT) + torch.rand(n, device="weft")).cpu()
            for n in LENGTHS[:5]
        ]

    found = draws()
    assert compiles() == 3
    with torch_weft.configure(mode="direct"):
        assert_same(found, draws())


def test_a_failure_to_pad_costs_only_speed(compiled, monkeypatch):
    monkeypatch.setattr(families, "pad", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="could not be padded"):
        run_lengths(centered, LENGTHS[:4])
    assert compiles() == 4


def test_compile_shares_programs_among_its_signatures(by_counts):
    models = [torch.nn.Linear(4, 3), torch.nn.Linear(4, 3).to("weft")]
    models[1].load_state_dict(models[0].state_dict())
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]

    def step(index, x):
        loss = models[index](x).square().mean()
        loss.backward()
        optimizers[index].step()
        optimizers[index].zero_grad()
        return loss.detach()

    fast, sizes = torch_weft.compile(step), list(range(2, 50)) + list(range(5, 50, 4)) * 5
    random.Random(0).shuffle(sizes)
    for size in sizes:
        x = torch.randn(size, 4)
        assert_same(fast(1, x.to("weft")), step(0, x))
    assert torch_weft.metrics().replays > 20 and compiles() <= 6
    assert_same(models[1].state_dict(), models[0].state_dict())


def test_the_default_mode_defers_lengths_that_vary_once_asked(monkeypatch):
    monkeypatch.setattr(type(scheduler), "uses_clock", False)  # so that no trial is timed
    run_lengths(centered)
    for _ in range(2):
        torch_weft.wait_for_compiles()
        run_lengths(centered)
    torch_weft.reset_metrics()
    run_lengths(centered)
    metrics = torch_weft.metrics()
    assert (metrics.executions, metrics.interpreted_ops, compiles()) == (len(LENGTHS), 0, 0)
