"""Runs each engine in a process of its own, checks that they agree, and prints the ratios."""

import argparse
import contextlib
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.engines import ENGINES
from benchmarks.jobs import comparison
from benchmarks.jobs.catalog import JOB_ENGINES, JOBS, PARTS
from benchmarks.measure import MODES, OPERATORS
from benchmarks.processes import Figures, Process
from benchmarks.published import EXPERTS, PUBLISHED
from benchmarks.starts import DEEP, FIRST_SECONDS
from benchmarks.tables import print_table
from benchmarks.workloads import NAMES

WINDOWS_PER_ROUND = 3
# Without bfloat16 instructions ATen loses such a row five times over, which must not carry a mean.
LARGEST_COUNTED_GAIN = 2.0


class Runner:
    def __init__(self, gpu: bool, rounds: int) -> None:
        self.gpu, self.rounds = gpu, rounds
        self._rates: dict[str, float] = {}

    @contextlib.contextmanager
    def _started(
        self, kind: str, workload: str, engine: str, cache: str | None = None
    ) -> Iterator[Process]:
        """Weft starts with an empty cache, unless it is given one."""
        print(f"  {kind} {workload} {engine}", file=sys.stderr, flush=True)
        command = [sys.executable, "-m", "benchmarks.measure", kind, workload, engine]
        with tempfile.TemporaryDirectory() as empty:
            variables = os.environ | {"WEFT_CACHE_DIR": cache or empty, "WEFT_DISK_CACHE": "1"}
            with Process(command + ["--gpu"] * self.gpu, variables) as process:
                yield process

    def once(self, kind: str, workload: str, engine: str, cache: str | None = None) -> Figures:
        with self._started(kind, workload, engine, cache) as process:
            return process.figures()

    def start(self, workload: str, engine: str) -> Figures:
        with self._started("start", workload, engine) as process:
            return process.figures_with_family_memory()

    def ceiling(self, workload: str) -> Figures:
        """The least time for a step, with ATen's products or XLA's, whichever are faster."""
        work = self.once("ceiling", workload, "eager")
        if "flops" not in work:
            return work
        if (dtype := work["dtype"]) not in self._rates:
            rates = (self.once("product_rate", dtype, e)["rate"] for e in ("eager", "weft"))
            self._rates[dtype] = max(rates)
        rate = self._rates[dtype]
        return {"step": work["flops"] / rate, "rate": f"{rate / 1e9:.0f} GFLOP/s"}

    def compare(
        self, kind: str, workload: str, engines: Sequence[str], tolerance: float
    ) -> dict[str, Figures]:
        """Each engine's best figures over the rounds."""
        rounds = [{e: self.once(kind, workload, e) for e in engines} for _ in range(self.rounds)]
        for figures in rounds:
            check_results(workload, figures, tolerance)
        return {e: {k: min(r[e][k] for r in rounds) for k in rounds[0][e]} for e in engines}

    def take_turns(
        self, workload: str, engines: Sequence[str], tolerance: float
    ) -> dict[str, Figures]:
        """The engines time their windows in turn, so that a machine's moods hit them alike."""
        with contextlib.ExitStack() as stack:
            processes = {}
            for engine in engines:
                processes[engine] = stack.enter_context(self._started("hot", workload, engine))
                processes[engine].wait_until_ready()
            for _ in range(WINDOWS_PER_ROUND * self.rounds):
                for process in processes.values():
                    process.advance()
            figures = {engine: process.figures() for engine, process in processes.items()}
        check_results(workload, figures, tolerance)
        return figures


def check_results(workload: str, figures: dict[str, Figures], tolerance: float) -> None:
    first = next(iter(figures))
    for engine in figures:
        got, wanted = figures[engine]["result"], figures[first]["result"]
        is_close = isinstance(got, float) and math.isclose(got, wanted, rel_tol=tolerance)
        if not is_close and got != wanted:
            sys.exit(f"{workload}: {engine} gave {got}, but {first} gave {wanted}")


def print_ratios(
    title: str, results: dict[str, dict[str, Figures]], key: str, unit: float, invert: bool = False
) -> None:
    """A row per workload, with each engine's figure and its ratio to eager's."""
    engines = list(next(iter(results.values())))

    def ratio(row: dict[str, Figures], engine: str) -> float:
        return (row[engine][key] / row["eager"][key]) ** (-1 if invert else 1)

    rows = [
        [name, *(f"{row[e][key] / unit:.1f} ({ratio(row, e):.2f}x)" for e in engines)]
        for name, row in results.items()
    ]
    if len(results) > 1:
        means = (
            statistics.geometric_mean(ratio(row, e) for row in results.values()) for e in engines
        )
        rows.append(["geometric mean", *(f"{mean:.2f}x" for mean in means)])
    print_table(title, ["", *engines], rows)


def print_headline(results: dict[str, dict[str, Figures]]) -> None:
    engines = next(iter(results.values()))
    pairs = [("weft", "eager"), ("weft-compile", "eager"), ("weft-compile", "inductor")]
    rows = []
    for ours, peer in (pair for pair in pairs if set(pair) <= set(engines)):
        gains = {name: row[peer]["step"] / row[ours]["step"] for name, row in results.items()}
        mean = statistics.geometric_mean(min(g, LARGEST_COUNTED_GAIN) for g in gains.values())
        worst = min(gains, key=gains.__getitem__)
        rows.append([f"{ours} over {peer}", f"{mean:.2f}x", f"{gains[worst]:.2f}x ({worst})"])
    title = f"Published models, with no gain counted as more than {LARGEST_COUNTED_GAIN:.0f}x"
    print_table(title, ["", "geometric mean", "worst"], rows)


def _chosen(arguments: argparse.Namespace, known: Sequence[str]) -> list[str]:
    """Eager PyTorch, and those of a section's engines that were asked for."""
    return list(dict.fromkeys(["eager", *(e for e in arguments.engines if e in known)]))


def jobs(runner: Runner, arguments: argparse.Namespace) -> None:
    engines = _chosen(arguments, JOB_ENGINES)
    comparison.report(arguments.only, engines, arguments.parts, arguments.cache, runner.gpu)


def hot(runner: Runner, arguments: argparse.Namespace) -> None:
    engines = _chosen(arguments, ENGINES)
    everything = {}
    for group in (PUBLISHED, NAMES):
        results = {
            name: runner.take_turns(name, engines, _tolerance(name, runner.gpu))
            for name in arguments.workloads
            if name in group
        }
        if results and group is PUBLISHED:
            print_headline(results)
        if results:
            print_hot_loops(runner, results, engines)
        everything |= results
    if arguments.chart:
        from benchmarks.chart import draw_speedups

        draw_speedups(everything, arguments.chart)


def _tolerance(workload: str, gpu: bool) -> float:
    """Of the result after 12 steps."""
    return 2e-2 if gpu or workload.endswith("bfloat16") else 2e-3


def print_hot_loops(
    runner: Runner, results: dict[str, dict[str, Figures]], engines: Sequence[str]
) -> None:
    print_ratios("Median step, ms (speed over eager)", results, "step", 1e-3, invert=True)
    print_ratios("First step, ms (time over eager's)", results, "first", 1e-3)
    print_ratios("Peak memory, MB (over eager's)", results, "memory", 1e6)
    rows = []
    for name, row in results.items():
        limit = runner.ceiling(name)
        shares = (f"{limit['step'] / row[engine]['step']:.0%}" for engine in engines)
        rows.append([name, limit["rate"], *shares])
    print_table("Share of the machine's ceiling", ["", "ceiling", *engines], rows)
    print()
    late = [
        f"{row[e]['late_compiles']} in {name} on {e}"
        for name, row in results.items()
        for e in engines
        if row[e].get("late_compiles")
    ]
    print(f"late compiles: {', '.join(late) or 'none'}")


def experts(runner: Runner, _: argparse.Namespace) -> None:
    engines = ["eager", "weft", "weft-compile"]
    results = {
        name: runner.take_turns(name, engines, _tolerance(name, runner.gpu)) for name in EXPERTS
    }
    print_ratios("Median step, ms (speed over eager)", results, "step", 1e-3, invert=True)


def memory(runner: Runner, _: argparse.Namespace) -> None:
    engines = ["eager", "weft", "weft-compile"]
    figures = {engine: runner.once("large_optimizer", "adamw", engine) for engine in engines}
    check_results("adamw", figures, _tolerance("adamw", runner.gpu))
    results = {"AdamW on 100M parameters": figures}
    print_ratios("Peak memory, MB (over eager's)", results, "memory", 1e6)


def start(runner: Runner, arguments: argparse.Namespace) -> None:
    results = {}
    for name in [name for name in arguments.workloads if name in PUBLISHED] + [DEEP]:
        results[name] = {engine: runner.start(name, engine) for engine in ("eager", "weft")}
        check_results(name, results[name], _tolerance(name, runner.gpu))
    print_ratios("Longest step, ms (time over eager's)", results, "longest", 1e-3)
    print_ratios(f"Steps in the first {FIRST_SECONDS} s (over eager's)", results, "steps", 1)
    print_ratios(
        "Peak memory with the compiler's process, MB (over eager's)", results, "memory", 1e6
    )


def cold(runner: Runner, _: argparse.Namespace) -> None:
    results = {
        "60 ragged batches": runner.compare("ragged", "layer", ["eager", "weft"], 2e-2),
        "generate(), 64 tokens": runner.compare("decode", "growing", ["eager", "weft"], 0),
        "a loop over elements": runner.compare("elements", "all", ["eager", "weft"], 0),
    }
    print_ratios("From a cold start, ms (time over eager's)", results, "total", 1e-3)


def decode(runner: Runner, _: argparse.Namespace) -> None:
    results = {
        "static cache": runner.compare("decode", "static", ["eager", "weft", "weft-compile"], 0)
    }
    print_ratios("Median token, ms (speed over eager)", results, "step", 1e-3, invert=True)
    results = {
        f"{cache} cache": runner.compare("generate", cache, ["eager", "weft"], 0)
        for cache in ("growing", "static")
    }
    print_ratios("Five first calls of generate(), ms (time over eager's)", results, "total", 1e-3)
    print_ratios("A later call, ms (speed over eager)", results, "step", 1e-3, invert=True)


def host(runner: Runner, _: argparse.Namespace) -> None:
    costs = runner.compare("operator_costs", "all", ["eager", "weft"], 0)
    eager = {op: min(costs["eager"][f"{op} {mode}"] for mode in MODES) for op in OPERATORS}
    rows = [["eager", *(f"{eager[op] * 1e6:.1f}" for op in OPERATORS)]]
    for mode, label in MODES.items():
        ours = {op: costs["weft"][f"{op} {mode}"] for op in OPERATORS}
        rows.append([label, *(f"{t * 1e6:.1f} ({t / eager[op]:.2f}x)" for op, t in ours.items())])
    print_table("An operator on 8 elements, µs (time over eager's)", ["", *OPERATORS], rows)
    figures = runner.once("host_costs", "all", "weft")
    names = {
        "record": "recording an elementwise operator",
        "forward": "replaying a forward pass with 200 parameters",
        "training": "replaying an SGD step with 200 parameters",
        "adamw": "replaying an AdamW step with 200 parameters",
    }
    print_table("Host time", ["", "µs"], [[names[k], f"{figures[k] * 1e6:.1f}"] for k in names])


def compile_(runner: Runner, _: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as cache:
        runs = {
            "2 layers": runner.once("compile_time", "2", "weft", cache),
            "20 layers": runner.once("compile_time", "20", "weft"),
            "2 layers, warm cache": runner.once("compile_time", "2", "weft", cache),
        }
    if runs["2 layers"]["result"] != runs["2 layers, warm cache"]["result"]:
        sys.exit("the programs from disk gave another result")
    rows = [
        [n, f"{r['seconds']:.1f}", str(r["compiles"]), str(r["disk_hits"])] for n, r in runs.items()
    ]
    print_table("Compiling a GPT's training step", ["", "seconds", "compiles", "from disk"], rows)


def operators(*_: object) -> None:
    subprocess.run([sys.executable, "-m", "benchmarks.survey"], check=True)


def tokens(*_: object) -> None:
    subprocess.run([sys.executable, "-m", "benchmarks.decoding"], check=True)


def lengths(*_: object) -> None:
    subprocess.run([sys.executable, "-m", "benchmarks.lengths"], check=True)


def advice(*_: object) -> None:
    subprocess.run([sys.executable, "-m", "benchmarks.advice"], check=True)


SECTIONS = {
    section.__name__.rstrip("_"): section
    for section in (
        jobs,
        lengths,
        hot,
        operators,
        tokens,
        experts,
        memory,
        start,
        cold,
        decode,
        host,
        compile_,
        advice,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    names = (*PUBLISHED, *NAMES)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    engines = tuple(dict.fromkeys(ENGINES + JOB_ENGINES))
    parser.add_argument("--engines", nargs="+", choices=engines, default=engines)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS, help="these jobs")
    parser.add_argument(
        "--parts", type=int, choices=range(1, PARTS + 1), default=PARTS, help="end each job early"
    )
    parser.add_argument(
        "--cache", type=Path, help="keep the jobs' programs here, so that a second run is warm"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gpu", action="store_true", help="the GPU's sizes, on CUDA")
    parser.add_argument("--chart", type=Path, help="also draw the hot speeds in this SVG file")
    arguments = parser.parse_args()
    runner = Runner(arguments.gpu, arguments.rounds)
    for name, section in SECTIONS.items():
        if name in arguments.sections:
            section(runner, arguments)


if __name__ == "__main__":
    main()
