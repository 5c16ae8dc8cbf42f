"""What a mixture of experts needs: grouped products."""

import re

import pytest
import torch

import torch_weft
from tests.helpers import assert_matches_cpu
from tests.ops.gradients import assert_cases_match_cpu

grouped_mm = torch._grouped_mm


@pytest.mark.parametrize("ends", [[4, 4, 36, 40], [0, 0, 0, 40], [40, 40, 40, 40]], ids=str)
def test_every_form_of_a_grouped_product(ends, mode):
    offsets = torch.tensor(ends, dtype=torch.int32)
    cases = [
        (grouped_mm, torch.randn(40, 8), torch.randn(4, 8, 12), offsets),
        (grouped_mm, torch.randn(40, 8), torch.randn(4, 12, 8).mT, offsets),
        (grouped_mm, torch.randn(8, 40), torch.randn(40, 12), offsets),
        (grouped_mm, torch.randn(4, 12, 8), torch.randn(8, 40), offsets),
        (grouped_mm, torch.randn(4, 12, 8), torch.randn(4, 8, 4)),
    ]
    assert_cases_match_cpu(cases)


@pytest.mark.parametrize("sizes", [[1, 0, 2], [9, 3], [17, 1], [70, 0, 11, 23, 1, 34]], ids=str)
def test_groups_of_every_number_of_tiles(sizes, compiled):
    offsets, rows = torch.tensor(sizes).cumsum(0).int(), sum(sizes)
    weights = torch.randn(len(sizes), 12, 8)
    assert_cases_match_cpu(
        [(lambda x, w, ends: grouped_mm(x, w.mT, ends), torch.randn(rows, 8), weights, offsets)]
    )


def test_a_groups_nan_stays_in_that_group(compiled):
    tokens, offsets = torch.randn(24, 8), torch.tensor([3, 20, 24], dtype=torch.int32)
    tokens[3] = torch.nan
    assert_cases_match_cpu([(grouped_mm, tokens, torch.randn(3, 8, 4), offsets)])


def test_no_token_meets_every_expert(compiled):
    offsets = torch.arange(1, 17, dtype=torch.int32).mul(64).to("weft")
    result = grouped_mm(torch.ones(1024, 8).to("weft"), torch.ones(16, 8, 4).to("weft"), offsets)
    rows = re.findall(r"dot_general.*: \(tensor<(\d+)x8xf32>", torch_weft.hlo(result))
    assert rows == ["96", "64", "32"]


def test_bad_operands_are_named(compiled):
    tokens, weights = torch.ones(4, 8).to("weft"), torch.ones(2, 8, 4).to("weft")
    with pytest.raises(RuntimeError, match=r"\[2, 3\] groups"):
        grouped_mm(tokens, weights, torch.ones(3, dtype=torch.int32).to("weft"))
    with pytest.raises(RuntimeError, match="needs offsets"):
        grouped_mm(tokens, weights)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_a_published_architecture_trains_and_replays(family):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "moe_intermediate_size": 32, "head_dim": 8}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    experts = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2}
    config = AutoConfig.for_model(
        family, vocab_size=64, use_cache=False, **sizes, **counts, **experts
    )
    tokens = torch.randint(64, (8, 2, 32))

    def train(device):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(batch):
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        step = torch_weft.compile(step) if device == "weft" else step
        return [step(batch.to(device)) for batch in tokens], list(model.parameters())

    with torch_weft.configure(strict=True):
        assert_matches_cpu(train)
    assert torch_weft.metrics().replays
