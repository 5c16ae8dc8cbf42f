from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.ops.gradients import assert_cases_match_cpu


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_ctc_with_repeated_empty_and_impossible_targets(compiled, zero_infinity):
    log_probs = torch.randn(6, 5, 4).double().log_softmax(2)
    targets = torch.tensor([1, 1, 2, 3, 3, 3, 2])
    lengths = [6, 4, 3, 0, 1], [3, 0, 3, 0, 1]

    def loss(log_probs, targets):
        return F.ctc_loss(log_probs, targets, *lengths, 0, "none", zero_infinity)

    assert_cases_match_cpu([(loss, log_probs, targets)])


def test_ctc_with_lengths_on_the_device(compiled):
    log_probs, targets = torch.randn(5, 2, 4).log_softmax(2), torch.tensor([[0, 1, 9], [2, 2, 1]])
    lengths = torch.tensor([[4, 5], [2, 3]])

    def loss(*arguments):
        return torch.ops.aten._ctc_loss.Tensor(*arguments, 3)[0]

    inputs = log_probs, targets, *lengths
    assert_cases_match_cpu([(partial(F.ctc_loss, blank=3), *inputs), (loss, *inputs)])


def test_saturated_probabilities_and_kinks(compiled):
    x, target = torch.tensor([0.0, 1, 0, 1, 0.5]), torch.tensor([0.0, 1, 1, 0, 0.5])
    losses = [F.huber_loss, F.smooth_l1_loss, partial(F.smooth_l1_loss, beta=0)]
    cases = [(loss, x, target) for loss in losses]
    cases.append((lambda x: F.binary_cross_entropy(x, target.to(x.device)), x))
    cases.append((F.binary_cross_entropy_with_logits, 400 * x - 200, target))
    assert_cases_match_cpu(cases)


@pytest.mark.parametrize(
    ("loss", "target", "message"),
    [
        (F.binary_cross_entropy, [[0.5, 2.0]], "between 0 and 1"),
        (F.multi_margin_loss, [2], "out of range"),
        (F.multilabel_margin_loss, [[0, 2]], "out of range"),
        (lambda x, target: F.ctc_loss(x, target, (1,), (1,)), [2], "target 2"),
    ],
)
def test_a_bad_target_raises(compiled, loss, target, message):
    with pytest.raises(RuntimeError, match=message):
        loss(torch.full((1, 2), 0.5, device="weft"), torch.tensor(target, device="weft")).item()
