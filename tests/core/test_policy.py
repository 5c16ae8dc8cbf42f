"""The rule for compiling, with a clock that the tests set."""

import pytest
import torch

import torch_weft
from torch_weft.platforms import host_limits
from torch_weft.runtime.backend import current_target
from torch_weft.scheduling.builds import Build
from torch_weft.scheduling.policy import Budget, decide
from torch_weft.scheduling.records import Demand, GraphRecord, State
from torch_weft.scheduling.session import session


def record_of(segment):
    return GraphRecord(segment.graph, current_target(), segment.scalars, clock=0.0)


@pytest.fixture
def record(compiled):
    """It has taken all of a job of 100 seconds. Its compile takes 10, or 6 in pieces."""
    kept = torch.ones(3).to("weft") + 1
    record = record_of(session.pending_work())
    assert kept.sum().item() == 6
    record.state, record.runs, record.seconds, record.last_run = State.UNCOMPILED, 50, 100.0, 100.0
    record.whole_cost, record.build = 10.0, Build([], {}, missing_cost=6.0)
    return record


def budget(**changes):
    """The record's price is then 4 seconds, of the 10 that may be spent."""
    return Budget(**{"start": 0.0, "cores": 2, "jax_start": 1.0, "process_start": 1.0} | changes)


@pytest.mark.parametrize(
    ("changes", "is_due"),
    [
        ({}, True),
        ({"start": 70.0}, False),
        ({"start": 70.0, "cores": 4}, True),
        ({"start": 70.0, "jax_start": 0.0, "process_start": 0.0}, True),
        ({"spent": 7.0}, False),
        ({"spent": 7.0, "saved": 1.5}, True),
    ],
)
def test_a_tenth_of_the_job_and_all_savings_may_be_spent(record, changes, is_due):
    assert (decide(record, budget(**changes), 100.0) is State.COMPILING) == is_due


@pytest.mark.parametrize(
    "changes",
    [{"seconds": 15.0}, {"runs": 2}, {"first_run": 99.0}, {"last_run": 40.0}],
    ids=["would not have paid", "hardly repeated", "within one request", "no longer runs"],
)
def test_a_graph_must_have_earned_its_compile(record, changes):
    vars(record).update(changes)
    assert decide(record, budget(), 100.0) is State.UNCOMPILED


def test_the_disk_cache_is_asked_at_the_price_of_a_load(record):
    record.state, record.seconds = State.NEW, 4.0
    assert decide(record, budget(start=90.0), 100.0) is State.LOOKING_UP
    assert decide(record, budget(start=95.0), 100.0) is State.NEW


def test_what_is_asked_for_skips_the_budget(record):
    record.runs, record.seconds, record.demand = 0, 0.0, Demand.ANY_PROGRAM
    assert decide(record, budget(spent=1e9), 0.0) is State.COMPILING


def test_the_whole_follows_its_pieces_once_that_would_have_paid(record):
    record.state, record.build = State.IN_PIECES, Build([], {record.graph: object()})
    assert decide(record, budget(), 100.0) is State.COMPILING_WHOLE
    record.seconds, record.demand = 50.0, Demand.ANY_PROGRAM
    assert decide(record, budget(), 100.0) is State.IN_PIECES
    record.demand = Demand.BEST_PROGRAM
    assert decide(record, budget(), 100.0) is State.COMPILING_WHOLE


@pytest.mark.parametrize(
    ("runs", "weight", "is_due"), [(2, 999, False), (3, 171, True), (170, 3, False), (171, 3, True)]
)
def test_with_no_budget_counts_decide(record, runs, weight, is_due):
    record.state, record.runs, record.weight = State.NEW, runs, weight
    assert decide(record, None, 0.0) is (State.COMPILING if is_due else State.NEW)


@pytest.mark.parametrize(
    "name", ["LOOKING_UP", "COMPILING", "COMPILING_WHOLE", "COMPILED", "HOPELESS"]
)
def test_nothing_is_started_twice(record, name):
    record.state, record.demand = State[name], Demand.BEST_PROGRAM
    assert decide(record, budget(), 100.0) is decide(record, None, 100.0) is State[name]


def test_a_long_chain_of_tiny_writes_is_hopeless(compiled):
    x = torch.zeros(400).to("weft")
    kept = [torch.ones(()).to("weft") + 1 for _ in range(300)]
    for index, value in enumerate(kept):
        x[index] = value
    record = record_of(session.pending_work())
    assert not record.is_hopeless
    session.abandon_tape()
    with torch_weft.configure(mode="auto"):
        assert record.is_hopeless


GIB = 1 << 30
CONTAINERS = {
    "version 2": {
        "self/cgroup": "0::/pod/job",
        "pod/cpu.max": "50000 100000",
        "pod/job/cpu.max": "max 100000",
        "pod/memory.max": 2 * GIB,
        "pod/job/memory.max": "max",
        "pod/memory.current": 2 * GIB,
        "pod/memory.stat": f"active_file 7\ninactive_file {GIB}",
    },
    "version 1": {
        "self/cgroup": "4:memory:/not/mounted\n3:cpu,cpuacct:/",
        "cpu/cpu.cfs_quota_us": 50000,
        "cpu/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": 2 * GIB,
        "memory/memory.usage_in_bytes": GIB,
    },
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_containers_limits_count(name, tmp_path, monkeypatch):
    for path, text in (CONTAINERS[name] | {"meminfo": "MemAvailable:  99999999 kB"}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    monkeypatch.setattr(host_limits, "_PROC", tmp_path)
    monkeypatch.setattr(host_limits, "_CGROUPS", tmp_path)
    assert host_limits.usable_cores() == 0.5
    assert (host_limits.total_memory(), host_limits.free_memory()) == (2 * GIB, GIB)
