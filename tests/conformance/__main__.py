"""Runs PyTorch's operator and module samples on weft and on the CPU, and compares the answers.

Prints the first error of each entry that fails, and the operators that fell back to the CPU.
Results are kept in build/conformance.jsonl, where the newest for each suite and entry counts.
Once every entry has one, a run without --only writes docs/reference/operators.md and
fixed_part.txt. The exit status is 1 if a result departs from known_failures.toml.

    python -m tests.conformance --only '^(add|linalg.svd)$' --suite float32 gradients --trace
    python -m tests.conformance --failed
"""

import argparse
import collections
import dataclasses
import json
import os
import re
import sys
from pathlib import Path

# Most of the time goes to XLA. JAX's cache is keyed by the lowered program, so it stays valid while
# rules are edited, and suites that lower to the same programs share them.
os.environ["WEFT_DISK_CACHE"] = "0"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.expanduser("~/.cache/weft-conformance"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

import torch

from tests.conformance import fixed_part, known, report
from tests.conformance.checking import Result
from tests.conformance.database import entries
from tests.conformance.suites import SUITES
from tests.conformance.workers import run_jobs
from tests.helpers import ROOT


def parse_arguments():
    suites = "\n".join(f"  {n:16} {s} ({s.samples or 'all'} samples)" for n, s in SUITES.items())
    parser = argparse.ArgumentParser(
        prog="python -m tests.conformance",
        description=__doc__,
        epilog=f"suites:\n{suites}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--only", metavar="REGEX", default="", help="entries whose name has a match")
    add("--suite", metavar="NAME", nargs="+", choices=SUITES, default=list(SUITES))
    add("--samples", metavar="N", type=int, help="the most per entry, in place of the suite's")
    add("--failed", action="store_true", help="only what failed or fell back when it last ran")
    add("--resume", action="store_true", help="only what has not yet run with as many samples")
    add("--report", action="store_true", help="run nothing; write the page from what there is")
    add("--trace", action="store_true", help="print the traceback of each failure")
    add("--jobs", metavar="N", type=int, default=os.cpu_count(), help="processes")
    add("--results", metavar="FILE", type=Path, default=ROOT / "build" / "conformance.jsonl")
    return parser.parse_args()


def load_results(path):
    lines = path.read_text().splitlines() if path.exists() else []
    results = (Result(**json.loads(line)) for line in lines)
    return {(result.suite, result.entry): result for result in results}


def select_jobs(arguments, earlier):
    def is_wanted(suite, entry):
        result, limit = earlier.get((suite, entry)), arguments.samples or SUITES[suite].samples
        if result is None or (arguments.resume and not result.covers(limit)):
            return arguments.resume or not arguments.failed
        if arguments.failed:
            return result.is_wrong or bool(result.fallbacks)
        return not arguments.resume

    return [
        (suite, entry, arguments.samples)
        for suite in arguments.suite
        for entry in entries(SUITES[suite].database)
        if re.search(arguments.only, entry) and is_wanted(suite, entry)
    ]


def show(result, with_trace):
    label = f"{result.suite} {result.entry}:"
    if (result.suite, result.entry) in known.FAILURES:
        print(known.surprise(result) or f"known {label} {result.error[:60]}", flush=True)
    elif result.is_wrong:
        print(result.status.upper(), label, result.error, flush=True)
    if with_trace and result.trace:
        print(result.trace, flush=True)
    if result.fallbacks:
        print("FALLBACK", label, *result.fallbacks, flush=True)


def publish(results, even_if_partial):
    wanted = [(name, entry) for name, suite in SUITES.items() for entry in entries(suite.database)]
    current = [results[key] for key in wanted if key in results]
    if even_if_partial or len(current) == len(wanted):
        report.write(current)
        unreached = sorted(fixed_part.write(current))
        print("Wrote operators.md. Rules that no sample reaches:", *unreached or ["none"])


def main():
    arguments = parse_arguments()
    torch.set_num_threads(1)
    results = load_results(arguments.results)
    counts, surprises = collections.defaultdict(collections.Counter), 0
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    jobs = [] if arguments.report else select_jobs(arguments, results)
    for result in run_jobs(jobs, arguments.jobs):
        results[result.suite, result.entry] = result
        with arguments.results.open("a") as file:
            file.write(json.dumps(dataclasses.asdict(result)) + "\n")
        counts[result.suite].update([result.status, *["fell back"] * bool(result.fallbacks)])
        surprises += known.surprise(result) is not None
        show(result, arguments.trace)
    for suite, count in counts.items():
        print(f"{suite}:", ", ".join(f"{n} {what}" for what, n in count.items() if what != "empty"))
    if not arguments.only:
        publish(results, arguments.report)
    return int(surprises > 0)


if __name__ == "__main__":
    sys.exit(main())
