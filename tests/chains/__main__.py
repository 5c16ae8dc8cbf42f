"""Compiles random chains of operators as users get them, and compares the results with the CPU's.

A seed names one chain. Each fault is shrunk, and printed as a script that reproduces it.
"""

import argparse
import ast
import collections
import functools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.chains.generator import generate
from tests.chains.shrinker import shrink
from tests.chains.worker import Died, Worker, count_padded_runs

_OPTIONS = {"mode": "compiled", "strict": True, "disk_cache": False}
_CHAINS_PER_PROGRAM = 20
_CHAINS_PER_WORKER = 500  # then a new one starts, which bounds its memory


def check_seeds(seeds, options, shrinks=True, directory=None, padding=None):
    """Prints each fault, and returns how many chains met each end."""
    worker, counts = Worker(options, padding), collections.Counter()
    try:
        for start in range(0, len(seeds), _CHAINS_PER_PROGRAM):
            chains = {}
            for seed in seeds[start : start + _CHAINS_PER_PROGRAM]:
                try:
                    chains[seed] = worker.call(generate, seed)
                except Died:
                    print(f"seed {seed}: the CPU's own kernels crash", flush=True)
                    counts["skipped"] += 1
            for seed, fault in zip(chains, worker.faults(list(chains.values())), strict=True):
                counts[fault.kind if fault else "passed"] += 1
                if fault:
                    script = _script(seed, chains, fault, worker, shrinks)
                    print(script, flush=True)
                    if directory:
                        (directory / f"seed_{seed}.py").write_text(script)
        counts["of which padded"] = worker.call(count_padded_runs)
    finally:
        worker.stop()
    return counts


def _script(seed, chains, fault, worker, shrinks):
    chain, note = chains[seed], ""
    if shrinks:
        if alone := worker.faults([chain])[0]:
            chain, fault = shrink(chain, alone, worker)
        else:
            note = f"# Only beside others: --first-seed {min(chains)} --chains {len(chains)}\n"
    message = " ".join(fault.message.split())
    script = chain.reproducer(worker.options, fault.tolerance)
    return f"# seed {seed}, {fault.kind}: {message}\n{note}{script}"


def _option(text):
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected name=value, not {text!r}")
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return name, value


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chains", description=__doc__)
    parser.add_argument("--chains", type=int, default=20_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument(
        "--set",
        type=_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an option for torch_weft.configure",
    )
    parser.add_argument(
        "--vary-sizes",
        choices=("xla", "aten"),
        help="run larger forms first, so that each chain runs padded, with these kernels",
    )
    parser.add_argument("--no-shrink", action="store_true", help="print faults as they were drawn")
    parser.add_argument("--save", type=Path, metavar="DIRECTORY", help="write the scripts here too")
    arguments = parser.parse_args()
    if min(arguments.chains, arguments.workers) < 1:
        parser.error("--chains and --workers must be at least 1")
    if arguments.save:
        arguments.save.mkdir(parents=True, exist_ok=True)
    check = functools.partial(
        check_seeds,
        options=_OPTIONS | dict(arguments.set),
        shrinks=not arguments.no_shrink,
        directory=arguments.save,
        padding=arguments.vary_sizes,
    )
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.chains)
    shares = [seeds[i : i + _CHAINS_PER_WORKER] for i in range(0, len(seeds), _CHAINS_PER_WORKER)]
    counts, padded = collections.Counter(), 0
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("fork")) as pool:
        for share in pool.map(check, shares):
            padded += share.pop("of which padded")
            counts += share
            print(f"# {counts.total()} of {len(seeds)} chains: {dict(counts)}", flush=True)
    failed = counts.total() - counts["passed"] - counts["skipped"]
    if arguments.vary_sizes:
        print(f"{padded} ran padded")
    print(f"{counts['passed']} passed, {failed} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
