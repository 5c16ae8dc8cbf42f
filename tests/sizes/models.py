"""Small models of each kind whose batches differ in size, and a loop that trains them."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.jobs.text import sentences

VOCABULARY = 101
_TRANSFORMER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 20,
    "intermediate_size": 28,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def tokens(texts):
    """As a tokenizer gives them with `padding=True`, at about four letters to a token."""
    rows = [
        torch.tensor([2 + sum(word[i : i + 4].encode()) % 99 for i in range(0, len(word), 4)])
        for word in texts
    ]
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def _text(steps, size=4):
    texts = sentences(steps * size)
    return [tokens(texts[start : start + size]) for start in range(0, len(texts), size)]


def _labels(batch):
    return batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)


def bert(steps):
    import transformers

    config = transformers.BertConfig(**_TRANSFORMER)
    batches = [batch | {"labels": batch["input_ids"][:, 0] % 2} for batch in _text(steps)]
    return transformers.BertForSequenceClassification(config), batches


def llama(steps):
    import transformers

    config = transformers.LlamaConfig(**_TRANSFORMER, num_key_value_heads=1)
    return transformers.LlamaForCausalLM(config), [b | {"labels": _labels(b)} for b in _text(steps)]


def t5(steps):
    import transformers

    sizes = {"d_model": 20, "d_kv": 10, "d_ff": 28, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    batches = _text(2 * steps)
    pairs = zip(batches[::2], batches[1::2], strict=True)
    return transformers.T5ForConditionalGeneration(config), [
        a | {"labels": _labels(b)} for a, b in pairs
    ]


class GraphNetwork(nn.Module):
    """A convolution with a loop at each node, attention over the edges, and a sum by graph."""

    def __init__(self):
        super().__init__()
        self.first, self.score, self.head = nn.Linear(5, 12), nn.Linear(24, 1), nn.Linear(12, 3)
        self.norm = nn.BatchNorm1d(12)

    def forward(self, x, edges, graph, labels):
        loops = torch.arange(len(x), device=x.device).repeat(2, 1)
        source, target = torch.cat([edges, loops], 1)
        scale = x.new_zeros(len(x)).scatter_add_(0, target, x.new_ones(len(target))).rsqrt()
        messages = self.first(x).index_select(0, source) * (scale[source] * scale[target])[:, None]
        x = self.norm(x.new_zeros(len(x), 12).index_add_(0, target, messages)).tanh()
        scores = self.score(torch.cat([x[source], x[target]], 1))
        peak = x.new_zeros(len(x), 1).scatter_reduce(0, target[:, None], scores.detach(), "amax")
        weights = (scores - peak[target]).exp()
        weights = weights / x.new_zeros(len(x), 1).index_add(0, target, weights)[target]
        x = F.dropout(
            torch.zeros_like(x).index_add(0, target, weights * x[source]), 0.1, self.training
        )
        pooled = x.new_zeros(len(labels), 12).index_add(0, graph, x) / len(x)
        return F.cross_entropy(self.head(pooled), labels)


def graph_network(steps):
    draw, batches = random.Random(0), []
    for edges in draw.sample(range(150, 600), steps):
        nodes = draw.randint(edges // 5, edges // 3)
        parts = {"x": torch.randn(nodes, 5), "edges": torch.randint(nodes, (2, edges))}
        batches.append(parts | {"graph": torch.arange(nodes) % 4, "labels": torch.randint(3, (4,))})
    return GraphNetwork(), batches


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        first = nn.Conv1d(1, 6, 7, 3), nn.GroupNorm(3, 6), nn.GELU()
        self.features = nn.Sequential(*first, nn.Conv1d(6, 6, 3, 2, 1), nn.MaxPool1d(2))
        self.memory = nn.LSTM(6, 5, batch_first=True, bidirectional=True)
        self.back = nn.ConvTranspose1d(10, 1, 4, 2)

    def forward(self, sound):
        states, (last, _) = self.memory(self.features(sound).mT)
        echo = self.back(states.mT)
        return F.mse_loss(echo, sound[..., : echo.shape[2]]) + last.std()


def listener(steps):
    draw = random.Random(0)
    return Listener(), [{"sound": torch.randn(3, 1, draw.randint(130, 250))} for _ in range(steps)]


class Viewer(nn.Module):
    def __init__(self):
        super().__init__()
        first = (
            nn.Conv2d(3, 4, 3, 2, 1, bias=False),
            nn.BatchNorm2d(4),
            nn.Tanh(),
            nn.MaxPool2d(3, 2, 1),
        )
        last = nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3)
        self.layers = nn.Sequential(*first, nn.Conv2d(4, 6, 3, groups=2), nn.Dropout(0.2), *last)

    def forward(self, images, labels):
        return F.cross_entropy(self.layers(images), labels)


def viewer(steps):
    draw = random.Random(0)
    shapes = [
        (draw.randint(2, 7), 3, draw.randint(33, 47), draw.randint(33, 47)) for _ in range(steps)
    ]
    return Viewer(), [{"images": torch.randn(s), "labels": torch.randint(3, s[:1])} for s in shapes]


MODELS = {f.__name__: f for f in (bert, llama, t5, graph_network, listener, viewer)}


def train(name, device, steps, has_dropout=False, wrap=lambda step: step):
    """The weights and buffers after so many steps of AdamW, with clipping and a schedule."""
    torch.manual_seed(0)
    model, batches = MODELS[name](steps)
    model.to(device)
    for module in model.modules():
        module.training = has_dropout or isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)
    # With the usual epsilon, a gradient that is truly zero turns its rounding into whole steps.
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-4)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps)

    @wrap
    def step(batch):
        result = model(**batch)
        loss = getattr(result, "loss", result)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    losses = []
    for batch in batches:
        losses.append(step({key: value.to(device) for key, value in batch.items()}).item())
        schedule.step()
    return torch.tensor(losses), {key: value.cpu() for key, value in model.state_dict().items()}
