"""The jobs: how long each is, and how closely an engine must agree with eager PyTorch."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.jobs import from_scratch, pretrained

JOB_ENGINES = ("eager", "weft", "weft-direct", "inductor", "onnxruntime")
PARTS = 12


def every_number(answers: Sequence[Any]) -> list[float]:
    return np.concatenate([np.ravel(answer) for answer in answers]).tolist()


def mean_loss(losses: Sequence[float]) -> list[float]:
    """Of the whole job, and of its last third."""
    return [float(np.mean(losses)), float(np.mean(losses[-len(losses) // 3 :]))]


def episodes(losses: Sequence[list[float]]) -> list[float]:
    """The better the policy, the fewer episodes its actions make up."""
    return [sum(map(len, losses))]


@dataclass(frozen=True)
class Job:
    """`script(engine, requests)` yields once when it is set up, then the answer to each request.

    A script that draws random numbers on the device takes `is_random=False` to draw none.
    """

    script: Callable[..., Iterator[Any]]
    requests_per_part: int
    result: Callable[[Sequence[Any]], list[float]] = every_number
    absolute_tolerance: float = 0.0
    relative_tolerance: float = 0.0
    is_random: bool = False
    has_onnx: bool = False


def _embedding(batch: int, requests_per_part: int) -> Job:
    script = functools.partial(pretrained.embed, batch=batch)
    return Job(script, requests_per_part, absolute_tolerance=1e-5, has_onnx=True)


JOBS = {
    "embed": _embedding(batch=16, requests_per_part=5),
    "queries": _embedding(batch=1, requests_per_part=80),
    "finetune": Job(pretrained.finetune, 4, mean_loss, absolute_tolerance=0.1, is_random=True),
    "chat": Job(pretrained.chat, 1),
    "translate": Job(pretrained.translate, 1),
    "transcribe": Job(pretrained.transcribe, 2),
    "words": Job(from_scratch.words, 20, mean_loss, relative_tolerance=0.05, is_random=True),
    "digits": Job(from_scratch.digits, 18, mean_loss, absolute_tolerance=0.2, is_random=True),
    "agent": Job(from_scratch.agent, 6, episodes, relative_tolerance=1.0, is_random=True),
}
