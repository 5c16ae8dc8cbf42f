"""The chart in docs/performance.md."""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt


def draw_speedups(results: dict[str, dict[str, dict[str, Any]]], path: Path) -> None:
    engines = [engine for engine in next(iter(results.values())) if engine != "eager"]
    figure, axes = plt.subplots(figsize=(max(8, len(results)), 3.8), layout="constrained")
    width = 0.8 / len(engines)
    for index, engine in enumerate(engines):
        speedups = [row["eager"]["step"] / row[engine]["step"] for row in results.values()]
        places = [n + (index + 0.5) * width - 0.4 for n in range(len(results))]
        axes.bar_label(axes.bar(places, speedups, width, label=engine), fmt="%.1f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(results)), [name.replace("-", "\n") for name in results])
    axes.set_ylabel("speed over eager PyTorch")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
