"""A fixed part of `make conformance`: every rule, every known failure, a slice of each suite."""

import zlib

import pytest

from tests.conformance import fixed_part, known
from tests.conformance.checking import check_entry
from tests.conformance.coverage import rule_names
from tests.conformance.database import entries
from tests.conformance.suites import SUITES

pytestmark = pytest.mark.usefixtures("by_counts")

FIXED_PART = fixed_part.read()
FEW_SAMPLES = 4  # enough without --slow, if they reach the entry's rules
# The other suites vary these, or what the fixed part runs.
QUICK_SUITES = (
    "bfloat16",
    "int64",
    "in-place",
    "out",
    "non-contiguous",
    "errors",
    "auto",
    "interpreter",
)
listed_release = pytest.mark.skipif(
    not known.IS_LISTED_RELEASE, reason="this release of PyTorch has other samples"
)


def check(suite, entry, samples=None):
    if entry not in entries(SUITES[suite].database):
        assert not known.IS_LISTED_RELEASE, f"the database has no entry {entry}"
        pytest.skip("this release of PyTorch has no such entry")
    return check_entry(suite, entry, samples)


@pytest.mark.parametrize(("suite", "entry", "samples"), FIXED_PART)
def test_entry_matches_the_cpu_and_reaches_its_rules(suite, entry, samples, request):
    rules, is_brief = FIXED_PART[suite, entry, samples], not request.config.getoption("--slow")
    result = check(suite, entry, min(samples, FEW_SAMPLES) if is_brief else samples)
    if result.limit < samples and not rules <= set(result.rules):
        result = check(suite, entry, samples)
    assert known.surprise(result) is None, result.trace
    assert rules <= set(result.rules) or not known.IS_LISTED_RELEASE


@listed_release
def test_the_fixed_part_reaches_every_rule():
    unreached = set(rule_names().values()).difference(*FIXED_PART.values())
    assert not unreached, "see 'Testing it' in docs/internals/adding-operators.md"


@listed_release
@pytest.mark.parametrize(("suite", "entry"), known.FAILURES)
def test_known_failure_still_fails(suite, entry):
    assert known.surprise(check(suite, entry)) is None


@pytest.mark.parametrize("index", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "suite", [s if s in QUICK_SUITES else pytest.param(s, marks=pytest.mark.slow) for s in SUITES]
)
def test_slice_of_suite(suite, index):
    """One entry in 64 per slice, and other entries for each suite. More where nothing compiles."""
    period = 16 if suite in ("auto", "interpreter", "errors", "meta-errors") else 64
    chosen = [
        entry
        for entry in entries(SUITES[suite].database)
        if zlib.crc32(f"{entry} {suite}".encode()) % period == index
        and (suite, entry) not in known.FAILURES
    ]
    results = [check(suite, entry, 1 if period == 64 else None) for entry in chosen]
    assert not list(filter(None, map(known.surprise, results)))
