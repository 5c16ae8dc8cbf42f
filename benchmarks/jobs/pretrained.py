"""The jobs that use a pretrained model. `catalog.Job` says what their `yield`s mean."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.engines import Engine
from benchmarks.jobs.sound import RATE, clips
from benchmarks.jobs.text import sentences

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_ONNX = "Xenova/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
WHISPER = "openai/whisper-tiny"
TOKENS_A_SECOND = 3  # of English that is read aloud


def _batches(count: int, size: int) -> list[list[str]]:
    texts = sentences(count * size)
    return [texts[start : start + size] for start in range(0, len(texts), size)]


def embed(engine: Engine, requests: int, batch: int) -> Iterator[Any]:
    from transformers import AutoModel, AutoTokenizer

    tokenizer, batches = AutoTokenizer.from_pretrained(MINILM), _batches(requests, batch)
    if engine.name == "onnxruntime":
        yield from _embed_with_onnx(tokenizer, batches)
        return
    model = engine.place(AutoModel.from_pretrained(MINILM))
    yield
    for texts in batches:
        inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        inputs = inputs.to(engine.device)
        with torch.no_grad():
            hidden = model(**inputs).last_hidden_state
        mask = inputs["attention_mask"].unsqueeze(-1).float()
        pooled = (hidden * mask).sum(1) / mask.sum(1).clamp(min=1e-9)
        yield F.normalize(pooled, dim=1).cpu().numpy()


def _embed_with_onnx(tokenizer: Any, batches: list[list[str]]) -> Iterator[Any]:
    """It pools in NumPy, so that PyTorch's threads do not compete with the session's."""
    import onnxruntime
    from huggingface_hub import hf_hub_download

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(hf_hub_download(MINILM_ONNX, "onnx/model.onnx"), options)
    yield
    for texts in batches:
        inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="np")
        (hidden,) = session.run(["last_hidden_state"], dict(inputs))
        mask = inputs["attention_mask"][..., None].astype(np.float32)
        pooled = (hidden * mask).sum(1) / mask.sum(1)
        yield pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def finetune(engine: Engine, requests: int, is_random: bool = True) -> Iterator[Any]:
    """It learns whether a sentence quotes code."""
    from transformers import (
        AutoModelForSequenceClassification,
        AutoTokenizer,
        get_linear_schedule_with_warmup,
    )

    tokenizer, batches = AutoTokenizer.from_pretrained(MINILM), _batches(requests, 8)
    model = AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=2)
    model = engine.place(model).train(is_random)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    schedule = get_linear_schedule_with_warmup(optimizer, requests // 10, requests)
    yield
    for texts in batches:
        inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        labels = torch.tensor([int('"' in text) for text in texts])
        loss = model(**inputs.to(engine.device), labels=labels.to(engine.device)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        yield loss.item()


def chat(engine: Engine, requests: int) -> Iterator[Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, texts = AutoTokenizer.from_pretrained(SMOLLM), sentences(requests)
    model = engine.place(AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32))
    yield
    for text in texts:
        messages = [{"role": "user", "content": f"Explain this to a beginner: {text}"}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        output = model.generate(**inputs.to(engine.device), min_new_tokens=48, max_new_tokens=48)
        yield output.tolist()


def translate(engine: Engine, requests: int) -> Iterator[Any]:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer, batches = AutoTokenizer.from_pretrained(T5), _batches(requests, 4)
    model = engine.place(AutoModelForSeq2SeqLM.from_pretrained(T5))
    yield
    for texts in batches:
        prompts = [f"translate English to German: {text}" for text in texts]
        inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(engine.device)
        yield model.generate(**inputs, num_beams=2, max_new_tokens=48).tolist()


def transcribe(engine: Engine, requests: int) -> Iterator[Any]:
    """The sound has no words, so each clip is made to give as many tokens as its speech would."""
    from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

    processor, sounds = AutoProcessor.from_pretrained(WHISPER), clips(requests)
    model = engine.place(AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER))
    yield
    for sound in sounds:
        features = processor(sound, sampling_rate=RATE, return_tensors="pt").input_features
        tokens = TOKENS_A_SECOND * len(sound) // RATE
        yield model.generate(
            features.to(engine.device), language="en", min_new_tokens=tokens, max_new_tokens=tokens
        ).tolist()
