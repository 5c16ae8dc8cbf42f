"""Programs as they start: from an empty cache, with no warm-up."""

import itertools
import statistics
import time
from typing import Any

import torch

from benchmarks import published, workloads
from benchmarks.engines import WARM_UP_STEPS, Engine, make_loop, seconds_for, training_loop

DEEP = "gpt-48"
FIRST_SECONDS = 45
Figures = dict[str, Any]


def start(name: str, engine: Engine) -> Figures:
    """The steps of a job's first 45 s, and its longest, which may be the first that is compiled."""
    torch.manual_seed(0)
    if name == DEEP:
        job = workloads.gpt(large=False, layers=48)
        job.batch = 1
        loop = training_loop(job, engine)
    else:
        loop = make_loop(name, engine)
    begun = time.perf_counter()
    times = [seconds_for(loop.step, engine) for _ in range(WARM_UP_STEPS)]
    result = loop.result()
    while time.perf_counter() < begun + FIRST_SECONDS:
        times.append(seconds_for(loop.step, engine))
    steps = sum(ended <= FIRST_SECONDS for ended in itertools.accumulate(times))
    engine.finish_compiles()
    times += [seconds_for(loop.step, engine) for _ in range(3)]
    return {"steps": steps, "longest": max(times), "result": result}


def generate(cache: str, engine: Engine) -> Figures:
    """Calls of 32 greedy tokens from a Llama of 135M parameters, each with a new prompt length."""
    torch.manual_seed(0)
    model = published.llama(30).model.to(engine.device).eval()
    options = {"min_new_tokens": 32, "max_new_tokens": 32, "pad_token_id": 0, "use_cache": True}
    # Eager PyTorch is always timed with the default cache, which is its faster one.
    options["cache_implementation"] = "static" if cache == "static" and engine.is_weft else None
    prompts = [torch.randint(1, 49152, (1, 8 + int(extra))) for extra in torch.randperm(12)]
    tokens = []

    def seconds(prompt: torch.Tensor) -> float:
        def call() -> None:
            tokens.extend(model.generate(prompt.to(engine.device), **options)[0].tolist())

        return seconds_for(call, engine)

    first = sum(map(seconds, prompts[:5]))
    engine.finish_compiles()
    later = statistics.median(map(seconds, prompts[5:]))
    return {"total": first, "step": later, "result": tokens}


def elements(_: str, engine: Engine) -> Figures:
    """864 turns of a loop that writes single elements."""
    torch.manual_seed(0)
    source = torch.randn(8, 9, 12).to(engine.device)
    index = torch.rand(8, 9, 12).argsort().to(engine.device)
    result, counts = torch.zeros_like(source), torch.zeros_like(source)

    def scatter() -> None:
        for i, j, k in itertools.product(*map(range, source.shape)):
            result[i, j, index[i, j, k]] = source[i, j, k]
            counts[i, j, index[i, j, k]] += 1

    return {"total": seconds_for(scatter, engine), "result": [result.tolist(), counts.tolist()]}
