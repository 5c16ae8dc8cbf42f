"""`generate()` as people call it, from a cold start to hot. The tokens are the CPU's."""

import copy
import pickle

import pytest
import torch
import transformers

import torch_weft

SIZES = {"vocab_size": 256, "num_hidden_layers": 3, "hidden_size": 64, "num_attention_heads": 4}
FAMILIES = {
    "llama": {"intermediate_size": 128, "num_key_value_heads": 2},
    "mistral": {"intermediate_size": 128, "num_key_value_heads": 2, "sliding_window": 12},
    "gpt2": {"bos_token_id": 0, "eos_token_id": 0},
}


def models(family):
    config = transformers.AutoConfig.for_model(
        family, **SIZES, **FAMILIES[family], initializer_range=0.2
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    return model, copy.deepcopy(model).to("weft")


def tokens(model, length, **options):
    prompt = torch.randint(1, 256, (2, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(prompt)
    mask[0, : length % 3] = 0
    options |= {"min_new_tokens": 20, "max_new_tokens": 20, "pad_token_id": 0}
    inputs = {"input_ids": prompt.to(model.device), "attention_mask": mask.to(model.device)}
    return model.generate(**inputs, **options).tolist()


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_are_the_cpus(family, cache, beams):
    on_cpu, on_weft = models(family)
    for length in (5, 9, 7, 14, 11):
        expected = tokens(on_cpu, length, num_beams=beams)
        assert tokens(on_weft, length, num_beams=beams, cache_implementation=cache) == expected
    assert torch_weft.metrics().executions > 20


def test_a_static_cache_replays_by_itself_for_any_prompt():
    on_cpu, on_weft = models("llama")
    tokens(on_weft, 5, cache_implementation="static")
    torch_weft.reset_metrics()
    assert tokens(on_weft, 17, cache_implementation="static") == tokens(on_cpu, 17)
    assert torch_weft.metrics().replays >= 18, torch_weft.explain()
    restored = pickle.loads(pickle.dumps(on_weft))
    assert tokens(restored, 6, cache_implementation="static") == tokens(on_cpu, 6)
