"""Trains a small character-level GPT on real text, then writes a sample.

An ordinary PyTorch script: only `import torch_weft` and the device's name are new.
"""

import argparse
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

import torch_weft

CONTEXT, WIDTH, HEADS, LAYERS, BATCH = 64, 128, 4, 3, 16


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.tokens(tokens) + self.positions))


def train(model: GPT, data: torch.Tensor, steps: int, device: str) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    windows = data.unfold(0, CONTEXT + 1, 1)
    losses = []
    for _ in (bar := tqdm(range(steps), unit="step")):
        batch = windows[torch.randint(len(windows), (BATCH,))].to(device)
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
        bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses


@torch.no_grad()
def generate(model: GPT, tokens: torch.Tensor, count: int) -> list[int]:
    generated = []
    for _ in range(count):
        following = torch.multinomial((model(tokens[None])[0, -1] / 0.7).softmax(-1), 1)
        tokens = torch.cat([tokens[1:], following])
        generated.append(int(following))
    return generated


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's documentation)")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--sample", type=int, default=400, help="characters to generate")
    parser.add_argument("--device", default="weft")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        text = arguments.text.read_text("utf-8-sig") if arguments.text else "".join(topics.values())
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {arguments.text} as UTF-8 text: {error}")
    if len(text) <= CONTEXT:
        parser.error(f"the text has {len(text)} characters; training needs more than {CONTEXT}")

    alphabet = sorted(set(text))
    codes = {character: code for code, character in enumerate(alphabet)}
    data = torch.tensor([codes[character] for character in text])
    torch.manual_seed(0)
    model = GPT(len(alphabet)).to(arguments.device)

    start = time.perf_counter()
    losses = train(model, data, arguments.steps, arguments.device)
    seconds = time.perf_counter() - start
    sample = generate(model, data[:CONTEXT].to(arguments.device), arguments.sample)

    sys.stdout.reconfigure(errors="replace")  # the terminal may lack some of the text's characters
    print(f"\n{''.join(alphabet[code] for code in sample)}\n")
    last = losses[-max(1, len(losses) // 20) :]
    print(f"loss: {losses[0]:.3f} at first, {sum(last) / len(last):.3f} at the end")
    print(f"speed: {arguments.steps * BATCH * CONTEXT / seconds:,.0f} tokens per second")
    metrics = torch_weft.metrics()
    print(
        f"XLA: {metrics.compiles} compiles in {metrics.compile_seconds:.1f} s, "
        f"{metrics.disk_hits} programs from disk, {metrics.executions} executions, "
        f"{sum(metrics.fallbacks.values())} fallbacks"
    )


if __name__ == "__main__":
    main()
