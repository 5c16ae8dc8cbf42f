"""Published architectures from `transformers`, with seeded weights.

Dropout is off, since each device has its own random numbers and results must agree.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from benchmarks.workloads import BATCHES, Training


@dataclass
class Inference:
    model: nn.Module
    inputs: torch.Tensor
    batch: int


class FirstOutput(nn.Module):
    """A model's logits or hidden states, as a matrix."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[0].flatten(0, -2)


def _build(
    task: str, family: str, dtype: torch.dtype = torch.float32, **settings: object
) -> nn.Module:
    import transformers  # only here, so that it is no part of the other workloads' memory

    config = transformers.AutoConfig.for_model(family, **settings)
    return FirstOutput(getattr(transformers, f"AutoModel{task}").from_config(config, dtype=dtype))


def llama(layers: int, dtype: torch.dtype = torch.float32) -> nn.Module:
    """The shapes of SmolLM2-135M."""
    return _build(
        "ForCausalLM",
        "llama",
        dtype,
        num_hidden_layers=layers,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=49152,
        tie_word_embeddings=True,
        use_cache=False,
    )


def _rows(batch: int, large: bool) -> tuple[int, int]:
    """Of a batch, and of all the data."""
    batch *= 16 if large else 1
    return batch, batch * BATCHES


def bert(large: bool) -> Inference:
    batch, count = _rows(1, large)
    return Inference(_build("", "bert"), torch.randint(30522, (count, 128)), batch)


def resnet(large: bool) -> Inference:
    batch, count = _rows(4, large)
    model = _build("ForImageClassification", "resnet", num_labels=1000)
    return Inference(model, torch.randn(count, 3, 224, 224), batch)


def convnext(large: bool) -> Inference:
    batch, count = _rows(2, large)
    # At its default of 1e-6, the scale would hide every block from the check of results.
    model = _build(
        "ForImageClassification", "convnext", num_labels=1000, layer_scale_init_value=0.1
    )
    return Inference(model, torch.randn(count, 3, 224, 224), batch)


def llama_bfloat16(large: bool) -> Inference:
    batch, count = _rows(1, large)
    return Inference(llama(12, torch.bfloat16), torch.randint(49152, (count, 256)), batch)


def minilm_training(large: bool) -> Training:
    batch, count = _rows(8, large)
    model = _build(
        "ForSequenceClassification",
        "bert",
        num_hidden_layers=6,
        hidden_size=384,
        intermediate_size=1536,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    return Training(model, torch.randint(30522, (count, 64)), torch.randint(2, (count,)), batch)


def llama_training(large: bool) -> Training:
    batch, count = _rows(2, large)
    tokens, labels = torch.randint(49152, (2, count, 256))
    return Training(llama(4), tokens, labels, batch)


def mobilenet_training(large: bool) -> Training:
    batch, count = _rows(8, large)
    model = _build(
        "ForImageClassification", "mobilenet_v2", num_labels=10, classifier_dropout_prob=0.0
    )
    images, labels = torch.randn(count, 3, 96, 96), torch.randint(10, (count,))
    # At the usual rate it is chaotic: two of the CPU's own kernels end 3% apart.
    return Training(model, images, labels, batch, rate=1e-6)


def mixtral_training(large: bool) -> Training:
    """Mixtral's proportions at a 16th of its width, with few words, so that the experts count."""
    batch, count = _rows(4, large)
    model = _build(
        "ForCausalLM",
        "mixtral",
        num_hidden_layers=4,
        hidden_size=256,
        intermediate_size=896,
        num_attention_heads=8,
        num_key_value_heads=2,
        vocab_size=2048,
        use_cache=False,
    )
    tokens, labels = torch.randint(2048, (2, count, 128))
    return Training(model, tokens, labels, batch)


EXPERTS = {"mixtral-training": mixtral_training}
PUBLISHED: dict[str, Callable[[bool], Inference | Training]] = {
    "bert": bert,
    "resnet": resnet,
    "convnext": convnext,
    "llama-bfloat16": llama_bfloat16,
    "minilm-training": minilm_training,
    "llama-training": llama_training,
    "mobilenet-training": mobilenet_training,
}
