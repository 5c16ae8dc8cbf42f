"""Fine-tune a sentence classifier, as docs/tutorial.md describes. Needs `pip install transformers`.

python examples/finetune_classifier.py --device cpu

It learns whether a sentence of Python's documentation quotes code. The time includes compiling.
"""

import argparse
import random
import re
import time
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import torch_weft

BATCH, LENGTH = 8, 48


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--device", choices=("weft", "cpu"), default="weft")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    prose, chance = " ".join(" ".join(topics.values()).split()), random.Random(0)
    sentences = re.findall(r"[A-Z][a-z]+ [^.]{20,300}\.", prose)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=2)
    model = model.to(args.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, args.steps)

    def step(tokens, mask, labels):
        loss = model(tokens, attention_mask=mask[:, None, None].bool(), labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    padding = "longest"
    if args.device == "weft":  # one shape, and so one program
        step, padding = torch_weft.compile(step), "max_length"

    start, losses = time.perf_counter(), []
    for number in range(1, args.steps + 1):
        texts = chance.sample(sentences, BATCH)
        inputs = tokenizer(
            texts, padding=padding, truncation=True, max_length=LENGTH, return_tensors="pt"
        )
        labels = torch.tensor(['"' in text for text in texts]).long()
        batch = inputs.input_ids, inputs.attention_mask, labels
        losses.append(step(*(tensor.to(args.device) for tensor in batch)))
        schedule.step()
        if number % 50 == 0 or number == args.steps:
            loss, losses = torch.stack(losses).mean().item(), []
            print(f"step {number}: loss {loss:.3f} after {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
