"""`generate()` as people call it, from a cold start to hot. The tokens are the CPU's."""

import copy
import os
import pickle

import pytest
import torch
import transformers

import torch_weft
from torch_weft.replay import growing_cache

SIZES = {"vocab_size": 256, "num_hidden_layers": 3, "hidden_size": 64, "num_attention_heads": 4}
FAMILIES = {
    "llama": {"intermediate_size": 128, "num_key_value_heads": 2},
    "mistral": {"intermediate_size": 128, "num_key_value_heads": 2, "sliding_window": 12},
    "gpt2": {"bos_token_id": 0, "eos_token_id": 0},
}


SMALL = {
    "intermediate_size": 128,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": None,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0),
}


def models(family, settings=None):
    settings = settings or FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **SIZES, **settings, initializer_range=0.2)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    return model, copy.deepcopy(model).to("weft")


def generated(model, length, **options):
    prompt = torch.randint(1, 256, (2, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(prompt)
    mask[0, : length % 3] = 0
    options |= {"min_new_tokens": 20, "max_new_tokens": 20, "pad_token_id": 0}
    inputs = {"input_ids": prompt.to(model.device), "attention_mask": mask.to(model.device)}
    return model.generate(**inputs, **options)


def tokens(model, length, **options):
    return generated(model, length, **options).tolist()


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_are_the_cpus(family, cache, beams):
    on_cpu, on_weft = models(family)
    for length in (5, 9, 7, 14, 11):
        expected = tokens(on_cpu, length, num_beams=beams)
        assert tokens(on_weft, length, num_beams=beams, cache_implementation=cache) == expected
    assert torch_weft.metrics().executions > 20


@pytest.mark.parametrize("cache", [None, "static"])
def test_decoding_replays_by_itself_for_any_prompt(cache):
    on_cpu, on_weft = models("llama")
    tokens(on_weft, 5, cache_implementation=cache)
    torch_weft.reset_metrics()
    assert tokens(on_weft, 17, cache_implementation=cache) == tokens(on_cpu, 17)
    assert torch_weft.metrics().replays >= 18, torch_weft.explain()
    restored = pickle.loads(pickle.dumps(on_weft))
    assert tokens(restored, 6, cache_implementation=cache) == tokens(on_cpu, 6)


@pytest.mark.parametrize("family", sorted(growing_cache.FAMILIES))
def test_each_listed_family_replays_with_the_default_cache(family):
    on_cpu, on_weft = models(family, SMALL)
    options = {"return_dict_in_generate": True, "output_logits": True}
    for length in (6, 8):  # with no padding, and with some
        expected = torch.stack(generated(on_cpu, length, **options).logits)
        actual = torch.stack(generated(on_weft, length, **options).logits)
        torch.testing.assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-4)
    assert torch_weft.metrics().replays >= 20, torch_weft.explain()


def test_a_family_that_is_not_listed_keeps_its_growing_cache():
    on_cpu, on_weft = models("falcon", {"alibi": True, "multi_query": False})
    assert tokens(on_weft, 8) == tokens(on_cpu, 8)


def test_the_default_cache_is_the_cpus_when_it_outgrows_its_room_and_is_used_again(monkeypatch):
    monkeypatch.delenv("TOKENIZERS_PARALLELISM", raising=False)

    def conversation(model):
        first = generated(model, 120, return_dict_in_generate=True)
        cache = first.cache
        kept = cache.layers[0].keys
        cache.crop(-5)
        again = first.sequences[:, :-5].roll(1, 1)
        again = torch.cat([again, again[:, :1]], 1)
        second = model.generate(again, cache=cache, max_new_tokens=9, pad_token_id=0)
        assert type(cache) is transformers.DynamicCache
        return [second, kept, *(x for layer in cache.layers for x in (layer.keys, layer.values))]

    expected, actual = map(conversation, models("llama"))
    torch.testing.assert_close([x.cpu() for x in actual], expected, rtol=1e-4, atol=1e-4)
    assert torch_weft.metrics().replays > 10
    assert "TOKENIZERS_PARALLELISM" not in os.environ


def test_nobody_sees_the_default_caches_padding():
    def widths(model):
        model.set_attn_implementation("eager")
        result = generated(model, 5, return_dict_in_generate=True, output_attentions=True)
        seen = [step[0].shape[-1] for step in result.attentions]
        attention = model.model.layers[0].self_attn
        attention.register_forward_hook(lambda _, __, out: seen.append(out[1].shape[-1]))
        generated(model, 5)
        return seen

    expected, actual = map(widths, models("llama"))
    assert actual == expected
