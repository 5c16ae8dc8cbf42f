"""Teaches a pretrained language model the style of Python's documentation, with LoRA, and then has
it write. An ordinary PEFT script: only `import torch_weft` and the device's name are new.
"""

import argparse
import sys
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_weft  # noqa: F401

MODEL = "distilbert/distilgpt2"
BATCH, CONTEXT = 4, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--prompt", default="The for statement is used to")
    parser.add_argument("--device", default="weft")
    arguments = parser.parse_args()
    if arguments.steps < 1 or not arguments.prompt:
        parser.error("--steps must be at least 1, and --prompt must not be empty")

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    text = " ".join(" ".join(topics.values()).split())
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    rows = tokens.unfold(0, CONTEXT, CONTEXT)
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(MODEL, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    adapter = LoraConfig(r=8, lora_alpha=16, fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = get_peft_model(base, adapter).to(arguments.device).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)

    losses = []
    for _ in (progress := trange(arguments.steps, desc="training")):
        batch = rows[torch.randint(len(rows), (BATCH,))].to(arguments.device)
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}")

    prompt = tokenizer(arguments.prompt, return_tensors="pt").to(arguments.device)
    options = {"repetition_penalty": 1.3, "pad_token_id": tokenizer.eos_token_id}
    written = model.eval().generate(**prompt, max_new_tokens=40, **options)
    sys.stdout.reconfigure(errors="replace")  # the terminal may lack some of its characters
    print(f"\n{tokenizer.decode(written[0])}\n")
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at the end")


if __name__ == "__main__":
    main()
