"""`generate()` as people call it, from a cold start to hot. The tokens are the CPU's."""

import copy
import pickle

import peft
import pytest
import torch
import transformers

import torch_weft
from tests.families import assert_decodes_like_the_cpu, tiny_model
from tests.helpers import assert_same

pytestmark = pytest.mark.usefixtures("by_counts")

SIZES = {"vocab_size": 256, "num_hidden_layers": 3, "hidden_size": 64, "num_attention_heads": 4}
FAMILIES = {
    "llama": {"intermediate_size": 128, "num_key_value_heads": 2},
    "mistral": {"intermediate_size": 128, "num_key_value_heads": 2, "sliding_window": 12},
    "gpt2": {"bos_token_id": 0, "eos_token_id": 0},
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


def test_a_model_whose_biases_depend_on_the_caches_length():
    on_cpu, on_weft = models("falcon", {"alibi": True, "multi_query": False})
    assert tokens(on_weft, 8) == tokens(on_cpu, 8)


@pytest.mark.parametrize("cache", [None, "static"])
def test_pefts_adapters_are_switched_between_answers(cache):
    def program(model):
        device = model.device
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model.cpu(), lora)
        model.add_adapter("other", lora)
        model.to(device).eval()

        def logits():
            options = {"return_dict_in_generate": True, "output_logits": True}
            return generated(model, 8, cache_implementation=cache, **options).logits

        results = [logits()]
        with model.disable_adapter():
            results.append(logits())
        for change in (
            lambda: model.set_adapter("other"),
            model.merge_adapter,
            model.unmerge_adapter,
        ):
            change()
            results.append(logits())
        return results

    expected, actual = map(program, models("llama"))
    assert_same(actual, expected, rtol=1e-4, atol=1e-4)
    assert torch_weft.metrics().replays >= 80, torch_weft.explain()


@pytest.mark.parametrize("beams", [1, 2])
def test_an_encoder_decoder_with_an_adapter_replays(beams):
    lora = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=2, init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("t5:seq2seq"), lora).eval()
    assert assert_decodes_like_the_cpu(model, num_beams=beams) >= 11
