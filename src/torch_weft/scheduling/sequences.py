"""Decides which work is deferred to the tape. All other work runs directly, and is only hashed.

A *sequence* is the calls between two host reads or optimizer steps. One that repeats is recorded,
which shows its graphs, and is deferred once they have programs. A *loop* is a stretch that repeats
inside a sequence, as in a simulation that never reads a value.
"""

import collections
import enum
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from torch_weft.diagnostics import events, timing
from torch_weft.diagnostics.sampling import sampler
from torch_weft.graph.loops import find_period
from torch_weft.runtime.trail import trail
from torch_weft.scheduling.records import Demand, GraphRecord, State
from torch_weft.scheduling.scheduler import scheduler

_MAX_SEQUENCES = 1024
_MAX_CALLS = 1 << 17  # in one sequence
# With no clock to go by: recording a call and interpreting it is slow, so few calls are.
_RECORDED_SHARE, _FREE_RECORDED_CALLS = 1 / 100, 4000
_FREE_SEQUENCES = 4  # the job's first, which are recorded as soon as they come again
_LONGEST_FREE_SEQUENCE = 1 << 14  # calls; a longer one is no step, but something like a whole text
_LEAST_SECONDS_PER_CALL = 1 / 4096  # several times what learning it and two recordings cost
_FEW_RUNS, _MANY_RUNS = 3, 32  # for one to be recorded within that share, and beyond it
_MAX_ATTEMPTS = 8  # at recording
_MAX_LOOP_ATTEMPTS = 3
_COMPILED_SHARE = 0.9  # of a sequence's work, for it to be deferred
_TRIAL_RUNS = 8
_LAUNCH_SECONDS = 0.0003
_LEAST_CREDIT_SECONDS = 0.005  # less is saved up, since telling the scheduler takes time too
_FIRST_LOOK, _LOOK_GROWTH = 128, 4  # calls, after which a loop is looked for
_FEW_TURNS, _MANY_TURNS = 4, 64  # a model's layers look like a loop of few turns
_POLL_SECONDS = 0.02
_MAX_MISSES = 4  # cuts of a loop in a row that find no program


class Stage(enum.Enum):
    COUNTED = enum.auto()  # it runs directly
    STUDIED = enum.auto()  # it is deferred, to find its graphs
    WAITING = enum.auto()  # it runs directly until they have programs
    DEFERRED = enum.auto()
    DROPPED = enum.auto()  # it runs directly for good


_EXPECTED = (Stage.STUDIED, Stage.DEFERRED)


def _is_ready(record: GraphRecord) -> bool:
    return record.is_ready


def _is_final(record: GraphRecord) -> bool:
    return record.state is State.COMPILED


def _seconds_waited() -> float:
    return timing.seconds[timing.Activity.WAITING]


def _recent_times() -> collections.deque[float]:
    return collections.deque(maxlen=_TRIAL_RUNS)


@dataclass(eq=False, slots=True)
class Sequence:
    """Or a loop, whose length is its period and whose runs are its turns."""

    length: int
    stage: Stage = Stage.COUNTED
    runs: int = 0  # those that no graph has been credited with
    seconds: float = 0.0  # likewise: what ATen's kernels took, beyond the cost of a launch
    is_asked_for: bool = False
    is_worth_it: bool = False  # to be recorded, and not merely among the job's first
    needs_whole: bool = False  # its graphs were too slow as pieces
    course: list[int] = field(default_factory=list)
    shares: dict[GraphRecord, float] = field(default_factory=dict)  # of its work, by graph
    attempts: int = 0
    lost_calls: int = 0  # deferred in vain since it last ran, for beginning as it does
    direct_times: collections.deque[float] = field(default_factory=_recent_times)
    trial_times: list[float] = field(default_factory=list)
    waited: float = 0.0  # for its last launches, after its end
    saving: float = 0.0  # by each deferred run

    def share_that(self, holds: Callable[[GraphRecord], bool]) -> float:
        return sum([share for record, share in self.shares.items() if holds(record)])

    def take_graphs(self, records: list[GraphRecord]) -> None:
        total = sum(record.weight for record in records) or 1
        counts = collections.Counter(records)
        self.shares = {record: count * record.weight / total for record, count in counts.items()}

    def credit_graphs(self) -> None:
        for record, share in self.shares.items():
            scheduler.credit(record, self.seconds * share, self.runs)
            if self.is_asked_for:
                scheduler.advance(record, Demand.BEST_PROGRAM)
        self.runs, self.seconds, self.is_asked_for = 0, 0.0, False

    def stage_by_programs(self) -> Stage:
        if self.share_that(_is_final if self.needs_whole else _is_ready) >= _COMPILED_SHARE:
            return Stage.DEFERRED
        is_possible = self.share_that(lambda record: not record.is_hopeless) >= _COMPILED_SHARE
        return Stage.WAITING if is_possible else Stage.DROPPED


class Way(enum.Enum):
    """In which the next operator goes."""

    DIRECT = enum.auto()
    LEARNING = enum.auto()  # directly but through Python, which so learns its calls for the tape
    DEFERRED = enum.auto()


class Sequences:
    """The session tells it what happens, and then follows `way`."""

    def __init__(self) -> None:
        self.way = Way.DIRECT
        self.loop: Sequence | None = None  # while one is deferred, which the trail does not see
        self._known: dict[object, Sequence] = {}
        self._expected: set[Sequence] = set()
        self._records: list[GraphRecord] = []  # of the cuts in this sequence or loop
        self._studied = self._misses = self._known_calls = 0
        self._spare_calls = float(_FREE_RECORDED_CALLS)
        self._opening = 0  # the hash of the first call, if that was expected
        self._left_course = False
        self._last_look = 0  # the length of the sequence then
        self._in_kernels = 0.0  # its seconds in them until then
        self._last_deferred: Sequence | None = None
        self._waited = 0.0  # all that had been, at its end
        self._open_loop: Sequence | None = None  # the last that was seen in a new sequence
        trail.expect([])
        trail.hear_all()
        trail.end(_FIRST_LOOK)

    def follow_trail(self) -> None:
        """The calls have joined an expected course or left it, or it is time to look for a loop."""
        is_on_course, so_far, length, _ = trail.progress()
        if is_on_course:
            self.way, self._opening = Way.DEFERRED, so_far
            if self._last_deferred is not None:
                self._last_deferred.waited += _seconds_waited() - self._waited
                self._last_deferred = None
            trail.look_at(0)
        elif self.way is not Way.DIRECT and not self._left_course:
            # A first step often differs from the rest only at its end, so learning goes on.
            self.way = Way.LEARNING if self.way is Way.LEARNING else Way.DIRECT
            self._left_course = True
            self._blame_courses(length)
            trail.look_at(max(_FIRST_LOOK, _LOOK_GROWTH * length))
        else:
            self.way = Way.DIRECT
            self._look_for_loop(length)

    def learns_calls(self) -> bool:
        """Inferring a new call's results would cost far more than running it.

        Only a sequence whose sizes keep changing has no other way to show its graphs.
        """
        if self.loop is None and any(map(self._must_be_inferred, self._begun())):
            return False
        self.way, self._known_calls = Way.LEARNING, 0
        if self.loop is not None and self.loop.stage is Stage.DEFERRED:
            self._leave_loop()
        elif self.loop is not None:
            self._miss()
        return True

    def _must_be_inferred(self, sequence: Sequence) -> bool:
        return sequence.stage is Stage.STUDIED and sequence.attempts > 0 and sequence.is_worth_it

    def _begun(self) -> list[Sequence]:
        """The expected ones that begin as the present one does."""
        return [sequence for sequence in self._expected if sequence.course[0] == self._opening]

    def count_learning(self, is_new: bool) -> None:
        self._known_calls = 0 if is_new else self._known_calls + 1
        if self.loop is not None and self._known_calls > self.loop.length:
            self.way = Way.DEFERRED

    def note_cut(self, records: list[GraphRecord]) -> None:
        if self.way is not Way.DEFERRED:
            return
        self._records += records
        if self.loop is not None and all(map(_is_ready, records)):
            self.loop.stage, self._misses = Stage.DEFERRED, 0
            self.loop.take_graphs(records)
            self._records.clear()
        elif self.loop is not None:
            self._miss()

    # Sequences

    def end(self, cut: Callable[[], None]) -> None:
        """`cut` launches what was deferred."""
        if self.loop is not None:
            cut()
            if self.loop is not None and self.loop.stage is not Stage.DEFERRED:
                self._leave_loop()
            return
        fingerprint, length, seconds = trail.end(_FIRST_LOOK)
        in_kernels, self._in_kernels = self._in_kernels + trail.take_kernel_seconds(), 0.0
        way, has_left, start = self.way, self._left_course, time.perf_counter()
        try:
            if way is not Way.DIRECT:
                cut()
        finally:
            records, self._records = self._records, []
            self.way, self._left_course, self._last_look = Way.DIRECT, False, 0
        if not length:
            return
        sampler.note_sequence(fingerprint)
        self._spare_calls += _RECORDED_SHARE * length
        sequence = self._find(fingerprint, length)
        if sequence.runs or sequence.stage is not Stage.COUNTED:
            self._open_loop = None
        if way is Way.DIRECT or has_left or sequence not in self._expected:
            if way is not Way.DIRECT and not has_left:  # it is only the beginning of another
                self._blame_courses(length)
            if way is Way.DIRECT:
                # A compile beside it slows a run, and would make any program look good.
                if not (sequence.direct_times and scheduler.is_compiling):
                    sequence.direct_times.append(seconds)
                sequence.seconds += max(in_kernels - _LAUNCH_SECONDS, 0.0)
            self._ran_directly(sequence)
            if self._is_negligible(sequence):
                trail.pass_over(fingerprint, _LAUNCH_SECONDS)
        elif way is Way.LEARNING:
            self._ran_learning(sequence)
        else:
            self._ran_deferred(sequence, records, start - seconds)

    def _is_negligible(self, sequence: Sequence) -> bool:
        """No program could gain on it, and noting its ends would be a good part of its time."""
        is_short = (
            sequence.runs >= _MANY_RUNS and sequence.seconds < sequence.runs * _LAUNCH_SECONDS
        )
        is_wanted = sequence.is_asked_for or sequence.stage in _EXPECTED
        return is_short and not is_wanted and scheduler.uses_clock

    def _find(self, key: object, length: int) -> Sequence:
        sequence = self._known.pop(key) if key in self._known else Sequence(length)
        self._known[key] = sequence  # the least recently run comes first
        if len(self._known) > _MAX_SEQUENCES:
            self._enter(self._known.pop(next(iter(self._known))), Stage.DROPPED)
            trail.hear_all()
        return sequence

    def _ran_directly(self, sequence: Sequence) -> None:
        sequence.runs += 1
        if sequence.stage is Stage.WAITING:
            if sequence.seconds < _LEAST_CREDIT_SECONDS and scheduler.uses_clock:
                return
            sequence.credit_graphs()
            self._enter(sequence, sequence.stage_by_programs())
        elif sequence.stage is Stage.COUNTED:
            sequence.is_worth_it = self._is_worth_recording(sequence)
            is_free = self._studied < _FREE_SEQUENCES and sequence.length <= _LONGEST_FREE_SEQUENCE
            if sequence.is_worth_it or (is_free and not sequence.attempts):
                sequence.course = trail.course()
                self._studied += 1
                self._enter(sequence, Stage.STUDIED)

    def _ran_learning(self, sequence: Sequence) -> None:
        sequence.runs += 1
        if sequence.stage is Stage.DEFERRED:  # a new size, which will be deferred if it returns
            self._attempted(sequence, _MANY_RUNS)
        elif sequence.attempts and not sequence.is_worth_it:
            self._enter(sequence, Stage.COUNTED)
        else:
            self._attempted(sequence)

    def _is_worth_recording(self, sequence: Sequence) -> bool:
        if sequence.is_asked_for:
            return True
        if scheduler.uses_clock:
            least_seconds = max(scheduler.least_seconds, _LEAST_SECONDS_PER_CALL * sequence.length)
            return sequence.runs >= _FEW_RUNS and sequence.seconds >= least_seconds
        return sequence.runs >= (_FEW_RUNS if self._spare_calls > 0 else _MANY_RUNS)

    def _attempted(self, sequence: Sequence, most: int = _MAX_ATTEMPTS) -> None:
        self._spare_calls -= sequence.length
        sequence.attempts += 1
        if sequence.attempts >= most:
            self._enter(sequence, Stage.DROPPED)

    def _ran_deferred(self, sequence: Sequence, records: list[GraphRecord], start: float) -> None:
        if sequence.shares.keys() != set(records):
            sequence.take_graphs(records)
        is_repeat = sequence.share_that(lambda record: record.runs > 1) >= _COMPILED_SHARE
        sequence.lost_calls = 0
        stage = sequence.stage_by_programs()
        if stage is Stage.DEFERRED:
            if sequence.stage is Stage.DEFERRED and not self._keeps_up(sequence, start):
                stage = self._after_lost_trial(sequence)
            sequence.attempts = 0
        elif not is_repeat:  # two recordings show which of its scalars change
            self._enter(sequence, Stage.STUDIED)
            self._attempted(sequence)
            return
        else:
            self._spare_calls -= sequence.length
            sequence.credit_graphs()
            stage = sequence.stage_by_programs()
        self._enter(sequence, stage)

    def _keeps_up(self, sequence: Sequence, start: float) -> bool:
        """Its first deferred runs are timed against its last direct ones.

        What counts is the host's time and its waits, since a launch may overlap the next recording.
        """
        trials, waited, sequence.waited = sequence.trial_times, sequence.waited, 0.0
        self._last_deferred, self._waited = sequence, _seconds_waited()
        is_fair = scheduler.uses_clock and not scheduler.is_compiling
        if len(trials) < _TRIAL_RUNS and sequence.direct_times and is_fair:
            trials.append(time.perf_counter() - start + waited)
            if len(trials) == _TRIAL_RUNS:
                direct = statistics.median(sequence.direct_times)
                sequence.saving = direct - statistics.median(trials)
        scheduler.credit_saving(max(sequence.saving, 0.0))
        return sequence.saving >= 0

    def _after_lost_trial(self, sequence: Sequence) -> Stage:
        events.note("compile", "its program is not used, since running directly is faster")
        if sequence.needs_whole or sequence.share_that(_is_final) >= _COMPILED_SHARE:
            return Stage.DROPPED
        sequence.needs_whole, sequence.saving, sequence.trial_times = True, 0.0, []
        return Stage.WAITING

    def _blame_courses(self, length: int) -> None:
        """Work was deferred in vain. What it resembled is not expected until it comes again."""
        self._spare_calls -= length
        for sequence in self._begun():
            sequence.lost_calls += length
            is_studied = sequence.stage is Stage.STUDIED
            if sequence.lost_calls > sequence.length or (is_studied and sequence.runs == 1):
                sequence.lost_calls = 0
                self._enter(sequence, Stage.COUNTED if is_studied else Stage.WAITING)

    def _enter(self, sequence: Sequence, stage: Stage) -> None:
        sequence.stage = stage
        if stage is Stage.DROPPED:
            sequence.shares = {}
        if sequence.course and (stage in _EXPECTED) != (sequence in self._expected):
            self._expected ^= {sequence}
            trail.expect([step for other in self._expected for step in other.course])

    def ask_for_programs(self) -> None:
        """For all that has repeated. What has not been recorded yet is, when it comes again."""
        trail.hear_all()
        if self._open_loop is not None:
            self._open_loop.is_asked_for = True
        for sequence in self._known.values():
            if sequence.shares:
                sequence.is_asked_for = True
                sequence.credit_graphs()
            elif sequence.runs > 1 and sequence.direct_times:
                sequence.is_asked_for = True

    def notice_programs(self) -> None:
        for sequence in self._known.values():
            if sequence.stage is Stage.WAITING:
                self._enter(sequence, sequence.stage_by_programs())

    # Loops

    def _look_for_loop(self, length: int) -> None:
        earlier, self._last_look = self._last_look, length
        self._in_kernels += (seconds := trail.take_kernel_seconds())
        calls = trail.last_calls(length - earlier)
        period = find_period(calls)
        if length >= _MAX_CALLS:
            self.end(lambda: None)
        elif period is None or len(calls) < _FEW_TURNS * period:
            trail.look_at(_LOOK_GROWTH * length)
        else:
            trail.look_at(length + max(_FIRST_LOOK, 2 * _FEW_TURNS * period))
            loop = self._open_loop = self._find((period, sum(calls[-period:])), period)
            loop.runs = loop.runs * bool(earlier) + len(calls) // period
            loop.seconds += seconds
            self._advance_loop(loop)

    def _advance_loop(self, loop: Sequence) -> None:
        if loop.stage is Stage.WAITING:
            loop.runs = 1
            loop.credit_graphs()
            loop.stage = loop.stage_by_programs()
        elif loop.stage is Stage.COUNTED and (loop.is_asked_for or self._has_turned_enough(loop)):
            loop.stage = Stage.STUDIED
        if loop.stage in _EXPECTED:
            self.end(lambda: None)
            self.loop, self.way, self._misses = loop, Way.DEFERRED, 0

    def _has_turned_enough(self, loop: Sequence) -> bool:
        is_long_enough = loop.seconds >= scheduler.least_seconds or not scheduler.uses_clock
        return loop.runs >= _MANY_TURNS and is_long_enough

    def _miss(self) -> None:
        self._misses += 1
        if self._misses > _MAX_MISSES:
            self._leave_loop()

    def _leave_loop(self) -> None:
        loop, self.loop, self.way = self.loop, None, Way.DIRECT
        assert loop is not None
        repeated = [record for record in self._records if self._records.count(record) > 1]
        self._records = []
        if repeated:
            loop.take_graphs(repeated)
            loop.runs, is_awaited = 1, loop.is_asked_for
            loop.credit_graphs()
            # `wait_for_compiles()` came before its graph was known, and no read is waiting.
            while is_awaited and not scheduler.collect():
                time.sleep(_POLL_SECONDS)
        loop.attempts += not loop.shares
        loop.stage = Stage.WAITING if loop.shares else Stage.COUNTED
        if loop.attempts >= _MAX_LOOP_ATTEMPTS and not loop.shares:
            loop.stage = Stage.DROPPED
