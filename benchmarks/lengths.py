"""Times jobs of varying lengths once their padded programs are there, in turns with eager."""

import argparse
import itertools
import time

import numpy as np
import torch

import torch_weft
from benchmarks.engines import Engine
from benchmarks.jobs.catalog import JOBS, PARTS
from benchmarks.tables import print_row, print_table

NAMES = "embed", "queries", "finetune"
WARM_UPS = 3  # each ends with `wait_for_compiles()`: to ask, to record, and for the rarer bounds


def measure(name: str) -> list[str]:
    job, seconds = JOBS[name], {"eager": 0.0, "weft": 0.0}
    count = PARTS * job.requests_per_part
    warm_up = min(count, 120)
    options = {"is_random": False} if job.is_random else {}
    scripts = {}
    for engine in seconds:
        torch.manual_seed(0)
        scripts[engine] = job.script(Engine(engine), WARM_UPS * warm_up + count, **options)
        next(scripts[engine])
    torch_weft.reset_metrics()
    for _ in range(WARM_UPS):
        for script in scripts.values():
            list(itertools.islice(script, warm_up))
        torch_weft.wait_for_compiles()
    programs = torch_weft.metrics().compiles + torch_weft.metrics().disk_hits
    torch_weft.reset_metrics()
    for _ in range(PARTS):
        answers = []
        for engine, script in scripts.items():
            start = time.perf_counter()
            answers.append(list(itertools.islice(script, job.requests_per_part)))
            seconds[engine] += time.perf_counter() - start
        np.testing.assert_allclose(*answers, rtol=0, atol=job.absolute_tolerance)
    metrics = torch_weft.metrics()
    share = 1 - metrics.interpreted_ops / metrics.ops
    speed = seconds["eager"] / seconds["weft"]
    return [f"`{name}`", f"{seconds['eager']:.1f}", f"{speed:.2f}x", f"{share:.0%}", str(programs)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lengths", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    names = parser.parse_args().only
    print_table("Once hot", ["Job", "Eager, s", "Speed", "Operators in programs", "Programs"])
    for name in names:
        print_row(measure(name))


if __name__ == "__main__":
    main()
