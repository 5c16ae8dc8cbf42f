"""Compiles samples of every operator for an H100, and lowers them for a TPU. Nothing is run.

The exit status is 1 if a result departs from known_failures.toml.
"""

import argparse
import collections
import os
import re
import sys

from tests.conformance.database import entries
from tests.conformance.workers import run_jobs
from tests.targets.operators import KNOWN_FAILURES, check_entry

TARGETS = ("h100", "tpu")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.targets", description=__doc__)
    parser.add_argument("--only", metavar="REGEX", default="", help="entries with a match")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--trace", action="store_true", help="print each failure's traceback")
    parser.add_argument("--jobs", metavar="N", type=int, default=os.cpu_count(), help="processes")
    arguments = parser.parse_args()
    names = [name for name in entries("operators") if re.search(arguments.only, name)]
    surprises = 0
    for target in arguments.targets:
        counts = collections.Counter()
        for result in run_jobs([(target, name) for name in names], arguments.jobs, check_entry):
            counts[result.status] += 1
            if result.is_wrong != ((target, result.entry) in KNOWN_FAILURES):
                surprises += 1
                details = result.trace if arguments.trace else result.error
                print(f"{target} {result.entry} {result.status}: {details}", flush=True)
        tried = counts.total() - counts["empty"]
        print(f"{target}: {counts['passed']} of {tried} operators", flush=True)
    return int(surprises > 0)


if __name__ == "__main__":
    sys.exit(main())
