"""The chart in docs/performance.md."""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt


def draw_speedups(results: dict[str, dict[str, dict[str, Any]]], path: Path) -> None:
    engines = [engine for engine in next(iter(results.values())) if engine != "eager"]
    figure, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
    width = 0.8 / len(engines)
    for index, engine in enumerate(engines):
        speedups = [row["eager"]["step"] / row[engine]["step"] for row in results.values()]
        places = [n + (index + 0.5) * width - 0.4 for n in range(len(results))]
        axes.bar_label(axes.bar(places, speedups, width, label=engine), fmt="%.1f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(results)), list(results))
    axes.set_ylabel("speed over eager PyTorch")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
