"""The report that `explain()` gives."""

import collections
import dataclasses
import textwrap
import time
from collections.abc import Iterator

from torch_weft.advice.graphs import Uncompiled, graphs_without_programs
from torch_weft.diagnostics import costs, events, timing
from torch_weft.diagnostics.costs import Cause
from torch_weft.diagnostics.events import Event
from torch_weft.diagnostics.meter import Kind
from torch_weft.diagnostics.metrics import Metrics
from torch_weft.diagnostics.sampling import NO_FRONT, sampler
from torch_weft.diagnostics.timing import Activity
from torch_weft.runtime.front import absence

_MOST_FINDINGS, _MOST_GRAPHS, _MOST_EVENTS = 4, 3, 6
_LEAST_SHARE = 0.02  # of the device's time, for a cause or a graph to be printed
_WIDTH = 100
_start = time.perf_counter()


@dataclasses.dataclass(frozen=True)
class Finding:
    problem: str
    remedy: str
    seconds: float  # an estimate of what the remedy would have saved
    sites: tuple[str, ...]  # the user's lines, the costliest first


@dataclasses.dataclass(frozen=True)
class Explanation:
    """Prints as a report. Its fields hold all that the report shortens, the costliest first."""

    seconds: dict[str, float]
    findings: list[Finding]
    graphs: list[Uncompiled]
    events: dict[Event, int]  # each distinct one, the oldest first, with its count
    metrics: Metrics

    def __str__(self) -> str:
        parts = self._times(), self._findings(), self._graphs(), self._events()
        return "\n\n".join(filter(None, map("\n".join, parts)))

    __repr__ = __str__

    def _times(self) -> Iterator[str]:
        counts = self.metrics
        notes = {
            "direct": f"{counts.interpreted_ops:,} operators, run one at a time",
            "compiled": "recording work, and launching its programs",
            "replayed": f"{counts.replays:,} calls",
            "compiling": f"{counts.captures:,} recordings; {counts.compiles:,} programs, which "
            f"took {counts.compile_seconds:.1f} s counting the background",
            "waiting": f"for {counts.executions:,} runs of programs",
            "copying": "between the CPU and the device",
            "elsewhere": "your own code, imports and loading",
        }
        total = sum(self.seconds.values())
        yield f"Where {total:.2f} s went:"
        for name, seconds in self.seconds.items():
            yield f"  {name:<10}{seconds:8.2f} s {seconds / total:4.0%}  {notes[name]}"

    def _matters(self, seconds: float) -> bool:
        return seconds >= _LEAST_SHARE * (sum(self.seconds.values()) - self.seconds["elsewhere"])

    def _findings(self) -> Iterator[str]:
        shown = [f for f in self.findings if self._matters(f.seconds)][:_MOST_FINDINGS]
        yield "What cost the most:" if shown else "Nothing was found that costs much time."
        for number, finding in enumerate(shown, 1):
            others = len(finding.sites) - 1
            where = finding.sites[0] + f" and {others} more line{'s' * (others > 1)}" * (others > 0)
            yield f"{number}. About {finding.seconds:.2f} s, at {where}"
            yield _paragraph(finding.problem)
            yield _paragraph(f"What to do: {finding.remedy}")
        if absence and all(finding.problem != NO_FRONT.problem for finding in shown):
            yield " ".join(NO_FRONT)

    def _graphs(self) -> Iterator[str]:
        if shown := [graph for graph in self.graphs if self._matters(graph.seconds)]:
            yield "Work that repeats, and has no program:"
        for graph in shown[:_MOST_GRAPHS]:
            yield f"-  {graph.seconds:.2f} s so far, ending at {graph.site}"
            yield _paragraph(graph.reason)

    def _events(self) -> Iterator[str]:
        latest_first = reversed(self.events.items())
        ranked = sorted(latest_first, key=lambda item: (item[0].kind == "cut", -item[1]))
        if ranked:
            yield f"Events ({min(len(ranked), _MOST_EVENTS)} of {len(ranked)}):"
        for event, count in ranked[:_MOST_EVENTS]:
            times = f" ({count:,} times)" * (count > 1)
            yield f"-  {event.kind} at {event.site}: {_abridged(event.reason)}{times}"


def _abridged(text: str) -> str:
    """The end of a reason says how it turned out."""
    return text if len(text) <= 2 * _WIDTH else f"{text[:_WIDTH]} ... {text[-_WIDTH // 2 :]}"


def _paragraph(text: str) -> str:
    return textwrap.indent(textwrap.fill(text, _WIDTH - 3, break_on_hyphens=False), "   ")


def explain(metrics: Metrics) -> Explanation:
    """Needs the session's lock."""
    return Explanation(_seconds(), _findings(), graphs_without_programs(), events.counts(), metrics)


def reset() -> None:
    global _start
    _start = time.perf_counter()
    timing.seconds[:] = [0.0 for _ in Activity]
    sampler.reset()
    costs.accounts.clear()
    events.clear()


def _seconds() -> dict[str, float]:
    calls, activities = sampler.since_reset(), timing.seconds
    between_reads = calls.seconds(Kind.READ)
    seconds = {
        "direct": calls.seconds(Kind.DIRECT) + between_reads + activities[Activity.INTERPRETING],
        "compiled": calls.seconds(Kind.RECORDED) + activities[Activity.LAUNCHING],
        "replayed": activities[Activity.REPLAYING],
        "compiling": activities[Activity.COMPILING],
        "waiting": activities[Activity.WAITING],
        "copying": calls.inside[Kind.COPY],
    }
    # Threads that work at once can count more than has passed.
    return seconds | {"elsewhere": max(time.perf_counter() - _start - sum(seconds.values()), 0.0)}


def _findings() -> list[Finding]:
    by_cause = collections.defaultdict[Cause, dict[str, float]](dict)
    for (cause, site), seconds in sorted(costs.accounts.copy().items(), key=lambda a: -a[1]):
        by_cause[cause][site] = seconds
    findings = [
        Finding(*cause, sum(sites.values()), tuple(sites)) for cause, sites in by_cause.items()
    ]
    return sorted(findings, key=lambda finding: -finding.seconds)
