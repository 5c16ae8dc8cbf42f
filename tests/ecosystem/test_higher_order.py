"""Flexible and jagged attention, and custom operators."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torch_weft
from tests.helpers import assert_same
from tests.ops.gradients import assert_cases_match_cpu, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def flexible(attend):
    def function(query, key, slopes):
        if query.is_cpu:  # which has no gradient for it
            places = torch.arange(16)
            bias = slopes[:, None, None] * (places - places[:, None])
            bias = bias.masked_fill(places > places[:, None], -math.inf)
            return F.scaled_dot_product_attention(query, key, key, bias, enable_gqa=True)
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 16, 16, "weft")

        def alibi(score, batch, head, i, j):
            return score + slopes[head] * (j - i)

        return attend(query, key, key, alibi, mask, enable_gqa=True)

    return function, torch.randn(2, 4, 16, 16), torch.randn(2, 2, 16, 16), torch.rand(4)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_flex_attention_with_a_learned_bias(is_compiled, compiled):
    attend = torch.compile(flex_attention) if is_compiled else flex_attention
    assert_cases_match_cpu([flexible(attend)], atol=1e-4, rtol=1e-5)


def test_flex_attention_follows_autocast():
    function, *inputs = flexible(flex_attention)
    with torch.autocast("weft", torch.bfloat16):
        assert function(*(x.to("weft") for x in inputs)).dtype == torch.bfloat16


@pytest.mark.parametrize("is_causal", [False, True])
def test_jagged_attention(is_causal, compiled):
    def attend(x):
        return F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3, is_causal=is_causal)

    def nested(tokens):
        offsets = torch.tensor([0, 1, 5, 7], device="weft")
        result = attend(torch.nested.nested_tensor_from_jagged(tokens, offsets))
        return result.transpose(1, 2).values()

    def one_by_one(tokens):
        return torch.cat([attend(x[None])[0].transpose(0, 1) for x in tokens.split([1, 4, 2])])

    tokens = [torch.randn(7, 2, 4)]
    assert_same(with_gradients(nested, tokens, "weft"), with_gradients(one_by_one, tokens, "cpu"))


def test_opcheck_passes_a_good_operator_and_fails_a_bad_one():
    @torch.library.custom_op("weft_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    twice.register_fake(torch.empty_like)
    twice.register_autograd(lambda context, grad: 2 * grad)
    x = torch.ones(3, device="weft", requires_grad=True)
    assert set(torch.library.opcheck(twice, (x,)).values()) == {"SUCCESS"}
    twice.register_fake(lambda x: x.new_empty(1))
    with pytest.raises(Exception, match="test_faketensor"):
        torch.library.opcheck(twice, (x,))
    assert not torch_weft.metrics().fallbacks
