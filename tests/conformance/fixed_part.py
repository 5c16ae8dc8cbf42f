"""The entries that `make test` runs so as to reach every rule. A full run chooses them."""

from pathlib import Path

from tests.conformance import known
from tests.conformance.coverage import rule_names
from tests.conformance.suites import SUITES

PATH = Path(__file__).with_name("fixed_part.txt")


def read():
    """(suite, entry, samples) -> the rules that it is there to reach."""
    rows = [line.split() for line in PATH.read_text().splitlines() if not line.startswith("#")]
    return {(suite, entry, int(n)): set(rules) for suite, entry, n, *rules in rows}


def write(results):
    """A greedy cover, which gives each rule to the first suite that reaches it."""
    missing, lines = set(rule_names().values()), []
    for suite in SUITES:
        passed = [r for r in results if r.suite == suite and not known.surprise(r)]
        # An entry that reaches few rules tests them more directly.
        for result in sorted(passed, key=lambda r: (len(r.rules), r.samples, r.entry)):
            if reached := missing.intersection(result.rules):
                missing -= reached
                lines.append(" ".join((suite, result.entry, str(result.samples), *sorted(reached))))
    header = (
        "# Written by `make conformance`: suite, entry, samples, and the rules that it must reach."
    )
    PATH.write_text("\n".join((header, *sorted(lines), "")))
    return missing
