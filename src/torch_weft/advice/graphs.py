"""Why a graph that has repeated has no program, and when one will have paid for itself."""

from typing import NamedTuple

from torch_weft.runtime import backend
from torch_weft.scheduling import policy
from torch_weft.scheduling.records import GraphRecord, State
from torch_weft.scheduling.scheduler import scheduler


class Uncompiled(NamedTuple):
    site: str
    seconds: float  # that its work has taken
    reason: str


def graphs_without_programs() -> list[Uncompiled]:
    """The one that has taken longest comes first."""
    records = scheduler.records() if backend.started() else []
    found = [
        Uncompiled(record.site, record.seconds, _reason(record))
        for record in records
        if record.runs > 1 and not record.is_ready
    ]
    return sorted(found, key=lambda graph: -graph.seconds)


def _reason(record: GraphRecord) -> str:
    if record.state is State.HOPELESS:
        return "It failed to compile, or its program was slower, so it will get none."
    if record.is_hopeless:
        return (
            "It writes many small pieces of one tensor, which XLA would take too long to compile. "
            "Collect the pieces in a list, and stack them."
        )
    if record.job is not None:
        return "Its program is being compiled or loaded now."
    if not scheduler.uses_clock:
        return f"It has run {record.runs} times, which is too few for a graph of its size."
    return f"{_obstacle(record)} torch_weft.wait_for_compiles() compiles it at once."


def _obstacle(record: GraphRecord) -> str:
    budget, gain = scheduler.budget, policy.gain(record)
    price = policy.price(record, budget)
    if record.state is State.NEW:  # that price is only for a look in the disk cache
        price += record.whole_cost / budget.cores
    cost = f"A program would cost about {price:.1f} s"
    if not gain:
        return f"{cost}, and the work is too small for it to save any."
    if gain < price:
        needed = record.seconds * price / gain
        return f"{cost}, and would pay for itself over {needed:.0f} s of this work."
    if budget.left(scheduler.clock()) < price:
        return f"{cost}, more than is left of the share of the job's time that compiles may take."
    return "It has not recurred for long enough, or has not run lately."
