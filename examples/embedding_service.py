"""Embed one query at a time, as docs/serving.md describes. Needs `pip install transformers`.

python examples/embedding_service.py --device cpu     # times sentences of Python's documentation
python examples/embedding_service.py --serve          # answers each line of input with JSON
"""

import argparse
import itertools
import json
import re
import sys
import time
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import torch_weft

LENGTHS = (16, 24, 32, 48, 64, 128)  # in tokens, and close together where most queries are


class Embedder:
    def __init__(self, name, device):
        self.tokenizer, self.device = AutoTokenizer.from_pretrained(name), device
        self.model = AutoModel.from_pretrained(name).to(device).eval()
        self.step = torch_weft.compile(self.pool) if device == "weft" else self.pool

    @torch.no_grad()
    def pool(self, tokens, mask):
        # transformers takes a mask of four dimensions as it is, and does not read it on the host.
        hidden = self.model(tokens, attention_mask=mask[:, None, None]).last_hidden_state
        return F.normalize((hidden * mask[..., None]).sum(1), dim=1)

    def embed_tokens(self, tokens):
        fitting = next(length for length in LENGTHS if length >= len(tokens))
        length = fitting if self.device == "weft" else len(tokens)  # the CPU needs no padding
        padded = torch.tensor([tokens + [self.tokenizer.pad_token_id] * (length - len(tokens))])
        mask = torch.arange(length)[None] < len(tokens)
        return self.step(padded.to(self.device), mask.to(self.device))[0].tolist()

    def embed(self, text):
        tokens = self.tokenizer(text, truncation=True, max_length=LENGTHS[-1]).input_ids
        return self.embed_tokens(tokens)

    def warm_up(self):
        """Three calls record a length. After 32 replays, one more slow call checks them."""
        for calls in (3, 40) if self.device == "weft" else (1,):
            for length in sorted(LENGTHS * calls):
                self.embed_tokens([0] * length)
            torch_weft.wait_for_compiles()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--device", choices=("weft", "cpu"), default="weft")
    parser.add_argument("--queries", type=int, default=1000, help="how many to time")
    parser.add_argument("--serve", action="store_true", help="read queries from standard input")
    args = parser.parse_args(argv)

    embedder, start = Embedder(args.model, args.device), time.perf_counter()
    embedder.warm_up()
    print(f"warmed up in {time.perf_counter() - start:.1f} s", file=sys.stderr)
    if args.serve:
        for line in sys.stdin:
            print(json.dumps(embedder.embed(line)), flush=True)
        return
    prose = " ".join(" ".join(topics.values()).split())
    sentences = itertools.cycle(re.findall(r"[A-Z][a-z]+ [^.]{20,300}\.", prose))
    start = time.perf_counter()
    total = sum(embedder.embed(text)[0] for text in itertools.islice(sentences, args.queries))
    print(f"{args.queries} queries in {time.perf_counter() - start:.1f} s, checksum {total:.4f}")


if __name__ == "__main__":
    main()
