"""Writes docs/reference/operators.md from the results of a full run."""

import collections
import platform
import textwrap
from pathlib import Path

import jax
import torch

from tests.conformance import known
from tests.conformance.comparison import ERROR_FACTOR
from tests.conformance.coverage import aten_operators, implementation
from tests.conformance.database import entries
from tests.conformance.suites import SUITES
from tests.helpers import ROOT


def write(results):
    template = Path(__file__).with_name("report_template.md").read_text()
    kinds = _implementations()
    counts = collections.Counter(kind for found in kinds.values() for kind in found)
    text = template.format(
        torch=torch.__version__.partition("+")[0],
        jax=jax.__version__,
        machine=f"{platform.system()} {platform.machine()}",
        crashes=sum(result.status == "crashed" for result in results),
        summary="\n".join(_summary_row(name, results) for name in SUITES),
        factor=ERROR_FACTOR,
        differences="\n".join(_difference_rows(results)),
        fallbacks="\n".join(_fallback_rows(results)),
        counts=counts,
        operators=_fallback_list(kinds),
    )
    (ROOT / "docs/reference/operators.md").write_text(text)


def _row(*cells):
    return "| " + " | ".join(map(str, cells)) + " |"


def _code(names):
    return ", ".join(f"`{name}`" for name in names)


def _summary_row(name, results):
    suite = SUITES[name]
    ran = [r for r in results if r.suite == name and r.status != "empty"]
    right = [r for r in ran if not r.is_wrong]
    native = [r for r in right if not r.fallbacks]

    not_run = len(entries(suite.database)) - sum(r.suite == name for r in results)
    count = f"{len(ran)} (**{not_run} not run**)" if not_run else len(ran)

    def share(part, target):
        percent = 100 * len(part) / max(len(ran), 1)
        verdict = f" (**missed** {target}%)" if target and percent < target else ""
        return f"{percent:.1f}%{verdict}"

    samples = f"{sum(r.samples for r in ran):,} of {sum(r.available for r in ran):,}"
    figures = share(right, suite.target)
    if (without := share(native, suite.target_without_fallback)) != share(right, None):
        figures += f"; {without} with no fallback"
    return _row(f"`{name}`", suite, count, figures, _limits(ran), samples)


def _limits(results):
    """Results that are merged from several runs may have had several limits."""
    limits = sorted({result.limit for result in results if not result.covers(None)})
    return " to ".join(map(str, sorted({limits[0], limits[-1]}))) if limits else "all"


def _difference_rows(results):
    causes = collections.defaultdict(lambda: collections.defaultdict(list))
    for result in results:
        if result.is_wrong:
            cause = known.FAILURES.get((result.suite, result.entry), "Not yet explained.")
            causes[cause][result.entry].append(result.suite)
    for cause, failures in sorted(causes.items()):
        where = (
            f"`{entry}` ({', '.join(sorted(suites, key=list(SUITES).index))})"
            for entry, suites in sorted(failures.items())
        )
        yield _row("; ".join(where), cause)


def _fallback_rows(results):
    causes = collections.defaultdict(set)
    for name in (op.split(".")[1] for result in results for op in result.fallbacks):
        causes[known.FALLBACKS.get(name, "Not yet explained.")].add(name)
    return [_row(_code(sorted(names)), cause) for cause, names in sorted(causes.items())]


def _implementations():
    """Operator -> kind -> overloads. Generic overloads beside others only lead to those."""
    kinds = {}
    for name, ops in aten_operators().items():
        found = collections.defaultdict(list)
        for op in ops:
            if kind := implementation(op):
                found[kind].append(op)
        if len(found) > 1:
            found.pop("generic", None)
        kinds[name] = found
    return kinds


def _fallback_list(kinds):
    names = []
    for name, found in kinds.items():
        is_in_place_form = name.endswith("_") and list(kinds.get(name[:-1], ())) == list(found)
        if "fallback" in found and not is_in_place_form:
            names += [name] if len(found) == 1 else [str(op)[5:] for op in found["fallback"]]
    return textwrap.fill(_code(names), 100)
