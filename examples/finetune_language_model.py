"""Fine-tune a Hugging Face language model on a text file. Needs `pip install transformers`.

python examples/finetune_language_model.py --text book.txt --steps 200 --bf16 --output tuned
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_weft

SAMPLE = "The warp is held taut on the loom, and the weft is drawn over and under it. " * 20


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai-community/gpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: a sentence, repeated)")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=32, help="tokens per sequence")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--bf16", action="store_true", help="autocast to bfloat16")
    parser.add_argument("--checkpointing", action="store_true", help="recompute activations")
    parser.add_argument("--output", type=Path, help="a folder for the tuned model")
    args = parser.parse_args(argv)
    try:
        text = args.text.read_text("utf-8-sig") if args.text else SAMPLE
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(text).input_ids)
    if len(tokens) < args.length:
        parser.error(f"the text has {len(tokens)} tokens, fewer than --length {args.length}")
    windows = tokens.unfold(0, args.length, 1)

    model = AutoModelForCausalLM.from_pretrained(args.model).to("weft").train()
    if args.checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)

    for step in range(1, args.steps + 1):
        batch = windows[torch.randint(len(windows), (args.batch_size,))].to("weft")
        with torch.autocast("weft", torch.bfloat16, enabled=args.bf16):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step in (1, args.steps) or step % 10 == 0:  # a read waits for the device
            print(f"step {step}: loss {loss.item():.3f}")

    continued = model.eval().generate(tokens[None, :4].to("weft"), max_new_tokens=12)
    print(repr(tokenizer.decode(continued[0])))
    print(f"fallbacks: {sum(torch_weft.metrics().fallbacks.values())}")
    if args.output:
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
