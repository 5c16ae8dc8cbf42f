"""torch_xla's helpers for a training script's progress: rates, lines of output, summaries."""

import datetime
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch_weft.compat import metrics, processes

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class RateTracker:
    """Items per second. `smooth_factor` is the weight of the past in `rate`."""

    def __init__(self, smooth_factor: float | None = None) -> None:
        self._past_weight = 0.4 if smooth_factor is None else smooth_factor
        self._began = self._last_time = time.perf_counter()
        self._count = self._last_count = 0.0
        self._rate: float | None = None

    def add(self, count: float) -> None:
        self._count += count

    def update(self, count: float) -> None:
        self._count = count
        self.rate()

    def rate(self) -> float:
        if self._count != self._last_count:
            now = time.perf_counter()
            latest = (self._count - self._last_count) / (now - self._last_time)
            past = latest if self._rate is None else self._rate
            self._rate = latest + self._past_weight * (past - latest)
            self._last_time, self._last_count = now, self._count
        return self._rate or 0.0

    def global_rate(self) -> float:
        return self._count / (time.perf_counter() - self._began)


def now(format: str = "%H:%M:%S") -> str:
    return datetime.datetime.now().strftime(format)


def _print_update(kind: str, device: object, **figures: object) -> None:
    shown = (f"{name}={value}" for name, value in figures.items() if value is not None)
    print(f"| {kind} Device={device}/{processes.global_ordinal()}", *shown, f"Time={now()}")


def print_training_update(
    device: object,
    step: int,
    loss: float,
    rate: float,
    global_rate: float,
    epoch: int | None = None,
    summary_writer: "SummaryWriter | None" = None,
) -> None:
    rates = {"Rate": f"{rate:.2f}", "GlobalRate": f"{global_rate:.2f}"}
    _print_update("Training", device, Epoch=epoch, Step=step, Loss=f"{loss:.5f}", **rates)
    write_to_summary(
        summary_writer, None, {"examples/sec": rate, "average_examples/sec": global_rate}
    )


def print_test_update(
    device: object, accuracy: float | None, epoch: int | None = None, step: int | None = None
) -> None:
    shown = None if accuracy is None else f"{accuracy:.2f}"
    _print_update("Test", device, Step=step, Epoch=epoch, Accuracy=shown)


def get_summary_writer(logdir: str | None) -> "SummaryWriter | None":
    if not logdir:
        return None
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(logdir)


def write_to_summary(
    summary_writer: "SummaryWriter | None",
    global_step: int | None = None,
    dict_to_write: Mapping[str, float] | None = None,
    write_xla_metrics: bool = False,
) -> None:
    if summary_writer is not None:
        counters = metrics.counter_names() if write_xla_metrics else []
        scalars = {name: metrics.counter_value(name) for name in counters}
        for name, value in {**scalars, **(dict_to_write or {})}.items():
            summary_writer.add_scalar(name, value, global_step)


def close_summary_writer(summary_writer: "SummaryWriter | None") -> None:
    if summary_writer is not None:
        summary_writer.close()
