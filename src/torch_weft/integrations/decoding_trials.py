"""Finds out whether a replay with a padded cache can stand in for a model's decoding step."""

import contextlib
import operator
from collections.abc import Callable, Iterator

import torch

from torch_weft.diagnostics.metrics import counters
from torch_weft.integrations import padded_cache
from torch_weft.integrations.padded_cache import Parts, Step
from torch_weft.replay import scope
from torch_weft.replay.ledger import Ledger
from torch_weft.replay.lessons import Lessons
from torch_weft.replay.nests import Unreplayable, is_device_tensor
from torch_weft.replay.places import Place
from torch_weft.replay.recorder import Recorder
from torch_weft.replay.recording import Recording
from torch_weft.replay.replay import Replay
from torch_weft.replay.surroundings import Flags
from torch_weft.replay.tracer import Tracer
from torch_weft.scheduling.session import session

DISAGREES = "a padded cache changes its results"
_SIZES = frozenset({"shape", "size", "numel", "nelement", "nbytes", "stride"})


class _SizeLedger(Ledger):
    """Also notes the shapes that the user's own code asks for."""

    def __init__(self, watch: "_Watch") -> None:
        super().__init__(watch, ())
        self._watch = watch

    def attribute(self, owner: object, name: str) -> None:
        super().attribute(owner, name)
        if name in _SIZES and is_device_tensor(owner) and self._watch.is_in_users_code():
            self._watch.shapes.add(owner.shape)


class _StepTracer(Tracer):
    def _before_write(self, owner: object) -> None:
        if self.is_rehearsal and self._ledger.is_old(owner):
            raise Unreplayable(f"it writes to {self._ledger.label(owner)}")


class _Watch(Recorder):
    """Of a call that may only compute. A rehearsal is stopped before it changes Python's state."""

    def __init__(self, function: Callable[..., object], is_rehearsal: bool) -> None:
        super().__init__(function, Lessons())
        self.shapes: set[torch.Size] = set()
        self._ledger = _SizeLedger(self)
        self._tracer = _StepTracer(self._ledger, self._optimizers)
        self._tracer.is_rehearsal = is_rehearsal

    def is_in_users_code(self) -> bool:
        frame = self._tracer.frame
        return frame is not None and scope.kind_of(frame.f_code.co_filename) is scope.Kind.USER

    def overlook(self, holder: object) -> None:
        """What the call reaches through `holder` counts as its own, and is not guarded."""
        places = Place(type, holder), Place(getattr, holder, "__dict__")
        self._ledger.ignored.update(place.identity for place in places)

    def watch(self, *args: object) -> tuple[Recording, set[torch.Size]]:
        counters.captures += 1
        shapes, recording = self.shapes, self.record(args, {})
        first = recording.sources.variable_count
        kept = range(first, first + len(recording.fixed_tensors))
        if recording.assigned or any(cell in kept for cell in recording.targets):
            raise Unreplayable("its decoding step changes a tensor outside the cache")
        if recording.effects or recording.stream_advance:
            raise Unreplayable("its decoding step draws random numbers")
        return recording, shapes


@contextlib.contextmanager
def trial() -> Iterator[None]:
    """Around work that the user did not ask for, whose errors only rule out a replay."""
    session.synchronize()  # the errors of the user's own work are to be raised
    try:
        try:
            yield
        finally:
            session.synchronize()
    except Exception as error:
        raise Unreplayable(
            f"its decoding step failed its trial with a padded cache: {error}"
        ) from None


def learn(model: torch.nn.Module, step: Step) -> tuple[object, Replay | str]:
    """Take the true step. Gives its outputs, and a replay or the reason why there is none."""
    parts, watch = step.padded_for_trial(), _Watch(padded_cache.call_plain, is_rehearsal=False)
    watch.overlook(step)  # the cache is the step's to change
    try:
        true = watch.watch(model, step, step.parts())
        with trial():
            replay = _rehearse(model, step, parts, _outputs_of(watch), *true)
    except Unreplayable as obstacle:
        obstacle.__traceback__ = None  # it would keep the model alive
        return _outputs_of(watch), str(obstacle)
    return _outputs_of(watch), replay


def _outputs_of(watch: _Watch) -> object:
    return watch.result[0]  # type: ignore[index]


def _rehearse(
    model: torch.nn.Module,
    step: Step,
    parts: Parts,
    outputs: object,
    true: Recording,
    true_shapes: set[torch.Size],
) -> Replay:
    from transformers.cache_utils import StaticCache, StaticLayer

    rehearsal = _Watch(padded_cache.call_padded, is_rehearsal=True)
    padded, shapes = rehearsal.watch(model, (StaticCache, StaticLayer), parts)
    # It might do anything at one length, which no trial at another would show.
    if not shapes <= true_shapes:
        raise Unreplayable("code outside the installed libraries reads the number of keys")
    if not step.agrees(outputs, parts, rehearsal.result):
        raise Unreplayable(DISAGREES)
    watched = {seen.place.identity: seen for seen in (*true.watched, *padded.watched)}
    padded.watched, padded.locks = list(watched.values()), list({*true.locks, *padded.locks})
    padded.flags = Flags(*map(operator.add, true.flags, padded.flags))
    with session.lock:
        return Replay(padded_cache.call_padded, padded, Lessons(), needs_same_stream=False)
