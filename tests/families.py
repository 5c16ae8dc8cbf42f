"""A tiny random model of any family in transformers, made by shrinking its default config."""

import contextlib
import dataclasses
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

import torch_weft
from tests.helpers import assert_same

WIDTH, HEADS, HEAD, LAYERS, WORDS, WINDOW = 32, 2, 16, 2, 96, 8
_MOST_WEIGHTS = 50e6
_FEATURES = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
# A family that has a decoder for other models' encoders, as BART has, is there in both forms.
_MAPPINGS = {
    "": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    ":seq2seq": {
        **modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    },
}
FAMILIES = {
    family + kind: name for kind, names in _MAPPINGS.items() for family, name in names.items()
}

# The first pattern that matches a field's name gives its greatest value.
_SIZES = {
    r"num_kv_shared_layers": 0,
    r"num_filters": 4,
    r"first_k_dense_replace|num_dense_layers|.*layer_(offset|index_start|start_index)": 1,
    r"n_groups?|mamba_n_groups|topk_group|num_expert_group|o_groups": 1,
    r".*layer_(index_end|end_index)": 1,
    r".*(layer_period|layer_group_size|window_pattern|attention_interval)|max_window_layers": 2,
    r".*(layers?|depth|num_blocks|layers_per_stack)(?<!feat_extract_layers)(?<!per_layer)": LAYERS,
    r"mamba_(n|num)_heads": 2 * WIDTH // HEAD,
    r".*heads|n_head|num_query_groups": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim": HEAD // 2,
    r".*(head_?dim|head_size|d_head|dim_head|d_kv|kv_channels)": HEAD,
    r".*(experts_per_tok(en)?|moe_k|moe_topk|top_k_experts)": 2,
    r".*experts|zero_expert_num": 4,
    r"sliding_window(_size)?|attention_(chunk|window)_size|attention_window|window_size": WINDOW,
    r"(mamba_)?chunk_size|.*(d_state|state_size|rank)": 8,
    r".*vocab(_size)?(_base|_per_layer_input)?": WORDS,
    r".*position(s|_embeddings)|n_ctx|max_seq_len": 256,
    r"mamba_d_ssm|attention_hidden_size": 2 * WIDTH,
    r".*(hidden|intermediate|embedding|forward)_(size|dim).*|.*(ffn|mlp|emb|embed|proj)_dim": WIDTH,
    r"d_model|n_embd|d_ff|dff|dim_ff|d_inner|lru_width": WIDTH,
    r".*(output|input|in|out)_dim|.*_channels?|adapter_input_size": WIDTH,
}


# What a default config leaves open, or what its sizes must satisfy beyond those patterns.
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_MIXED = ["linear_attention", "full_attention"]
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": HEAD, "budget": 2048, "compress_ratio": 4}
_SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE, "sliding_attention": _ROPE}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dory": {
        "num_hidden_layers": 4,
        "n_input_layers": 1,
        "n_output_layers": 1,
        "layer_types": None,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": _MIXED},
    "hrm_text": {"num_hidden_layers": 16},
    "hunyuan_v1_dense": {"head_dim": HEAD},
    "hunyuan_v1_moe": {"head_dim": HEAD},
    "inkling2_loop_text": {"n_layers_per_attn_res_block": 1},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": HEAD // 2},
    "mamba2": {"num_heads": 2 * WIDTH // HEAD},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "ministral": {"head_dim": HEAD},
    "moonshine_streaming": {"num_key_value_heads": HEADS},
    "nemotron": {"num_key_value_heads": HEADS},
    "nemotron_h": {"layers_block_type": [*_MIXED, "moe"], "num_key_value_heads": HEADS},
    "qwen4_exp_text": {f"indexer_{name}": value for name, value in _INDEXER.items()},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "rwkv": {"attention_hidden_size": WIDTH},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2},
}


def _shrunk(name, value):
    if re.search("token_(id|index)$", name) and value is not None:
        is_special = name.startswith(("eos", "bos", "pad", "decoder_start", "forced"))
        return 1 if is_special else WORDS - 1 - len(name) % 8 if type(value) is int else value
    if type(value) is not int:
        return value
    return min(value, next((n for k, n in _SIZES.items() if re.fullmatch(k, name)), value))


def _one_of_each(kinds, count):
    """Of a list with an entry for each layer."""
    distinct = [kind for i, kind in enumerate(kinds) if kind not in kinds[:i]]
    return (distinct * count)[:count]


def tiny_config(default, **settings):
    fields = {f.name: f for f in dataclasses.fields(default) if f.name in vars(default)}
    depth = getattr(default, "num_hidden_layers", None)
    changes = {}
    for name in fields:
        value = vars(default)[name]
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = tiny_config(value)
        elif isinstance(value, list | tuple) and len(value) == depth and depth > LAYERS:
            changes[name] = [_shrunk(name, x) for x in _one_of_each(value, LAYERS)]
        elif fields[name].default is None and re.search("head_dim|inner|_layers$", name):
            continue  # it follows from the others
        elif (small := _shrunk(name, value)) != value:
            changes[name] = small
    return type(default)(**changes | _SETTINGS.get(default.model_type, {}) | settings)


def tiny_model(family, **settings):
    kind = getattr(transformers, FAMILIES[family])
    default = transformers.CONFIG_MAPPING[family.partition(":")[0]]()
    is_decoder = {"is_decoder": True} if ":" not in family and "is_decoder" in vars(default) else {}
    config = tiny_config(default, **is_decoder, **settings)
    if kind.config_class is not type(config):
        config = config.get_text_config()
    with torch.device("meta"):
        if (weights := sum(p.numel() for p in kind(config).parameters())) > _MOST_WEIGHTS:
            raise ValueError(f"it still has {weights} weights")
    torch.manual_seed(0)
    model = kind(config).eval()
    for weight in model.parameters():  # or attention is uniform, and no position matters
        if weight.ndim > 1 and weight.is_floating_point():
            weight.data.normal_(0, weight.shape[-1] ** -0.5 if weight.ndim == 2 else 0.1)
    model.generation_config.update(decoder_start_token_id=1, use_cache=True)
    return model


def _text(model, length):
    ids = torch.randint(3, WORDS - 16, (2, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(ids)
    mask[0, slice(-2, None) if model.config.is_encoder_decoder else slice(2)] = 0
    takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
    return {"input_ids": ids} | ({"attention_mask": mask} if takes_mask else {})


def _sound(model, length):
    """In the first of the usual shapes that the encoder takes."""
    config, draw = model.config, torch.Generator().manual_seed(length)
    parts = (config, *(getattr(config, name) for name in config.sub_configs))
    bins = next((vars(c)[name] for c in parts for name in _FEATURES if name in vars(c)), WIDTH)
    frames = 2 * getattr(config, "max_source_positions", 0)
    for shape in [(8 * length, bins), (bins, frames), (400 * length,)]:
        sound = torch.randn(2, *shape, generator=draw)
        mask = torch.ones(2, frames if shape[-1] == frames else shape[0], dtype=torch.long)
        mask[0, -mask.shape[1] // 4 :] = 0
        with contextlib.suppress(Exception):
            model.get_encoder()(sound.to(model.device), attention_mask=mask.to(model.device))
            return {model.main_input_name: sound, "attention_mask": mask}
    raise ValueError("its encoder takes none of the usual inputs")


def decoded(model, length, new=6, **options):
    """The tokens, and the logits of each step, for a padded batch of two."""
    hears = model.config.is_encoder_decoder and model.main_input_name != "input_ids"
    inputs = (_sound if hears else _text)(model, length)
    options |= {"min_new_tokens": new, "max_new_tokens": new, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    inputs = {name: value.to(model.device) for name, value in inputs.items()}
    result = model.generate(**inputs, **{"num_beams": 1} | options)
    return result.sequences, result.logits


def assert_decodes_like_the_cpu(model, lengths=(9, 11, 12), **options):
    """Gives the number of steps that were replayed."""
    expected = [decoded(model, length, **options) for length in lengths]
    actual = [decoded(model.to("weft"), length, **options) for length in lengths]
    assert_same(actual, expected, rtol=1e-3, atol=1e-3)
    return torch_weft.metrics().replays
