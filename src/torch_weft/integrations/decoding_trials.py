"""Finds out whether a replay with a padded cache can stand in for a model's decoding step."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torch_weft.diagnostics.metrics import counters
from torch_weft.graph.subgraph import Subgraph
from torch_weft.integrations.cache_parts import opened
from torch_weft.integrations.padded_step import Step, call_padded, call_plain
from torch_weft.integrations.padding import POISON
from torch_weft.replay import scope
from torch_weft.replay.ledger import Ledger
from torch_weft.replay.lessons import Lessons
from torch_weft.replay.nests import Unreplayable, is_device_tensor, split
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
    except Unreplayable:
        raise
    except Exception as error:
        raise Unreplayable(
            f"its decoding step failed its trial with a padded cache: {error}"
        ) from None


def learn(model: torch.nn.Module, step: Step) -> tuple[object, Replay | str]:
    """Take the true step. Gives its outputs, and a replay or the reason why there is none."""
    try:
        with trial():
            copy = step.for_trial()
    except Unreplayable as obstacle:  # such as a want of memory
        return model(**step.inputs), str(obstacle)
    watch = _Watch(call_plain, is_rehearsal=False)
    watch.overlook(step)  # the cache is the step's to change
    try:
        true = watch.watch(model, step, step.true_arguments())
        with trial():
            replay = _rehearse(model, copy, _outputs_of(watch), step.cache, *true)
    except Unreplayable as obstacle:
        obstacle.__traceback__ = None  # it would keep the model alive
        return _outputs_of(watch), str(obstacle)
    return _outputs_of(watch), replay


def _outputs_of(watch: _Watch) -> object:
    return watch.result[0]  # type: ignore[index]


def _rehearse(
    model: torch.nn.Module,
    copy: Step,
    outputs: object,
    cache: object,
    true: Recording,
    true_shapes: set[torch.Size],
) -> Replay:
    rehearsal, tensors = _Watch(call_padded, is_rehearsal=True), copy.padded_tensors()
    padded, shapes = rehearsal.watch(model, *copy.arguments(tensors))
    # It might do anything at one length, which no trial at another would show.
    if not shapes <= true_shapes:
        raise Unreplayable("code outside the installed libraries reads the number of keys")
    if not _selections(padded) <= _selections(true):
        raise Unreplayable("it picks the best of its keys, and padding changes how ties are broken")
    if not copy.keeps_writes(padded):
        raise Unreplayable("its decoding step writes to a mask or to the encoder's outputs")
    if not agree(outputs, cache, copy.finish(tensors, rehearsal.result), copy.cache):
        raise Unreplayable(DISAGREES)
    for answer in padded.answers:
        if type(answer.value) is int and _follows_from_arguments(padded, answer.slot):
            raise Unreplayable("it reads a count, as of its tokens, on the host", answer.site)
    watched = {seen.place.identity: seen for seen in (*true.watched, *padded.watched)}
    padded.watched, padded.locks = list(watched.values()), list({*true.locks, *padded.locks})
    padded.flags = Flags(*map(operator.add, true.flags, padded.flags))
    with session.lock:
        return Replay(call_padded, padded, Lessons(), needs_same_stream=False)


def _follows_from_arguments(recording: Recording, slot: int) -> bool:
    """If so, it will differ at the next step."""
    cells = dict(zip(recording.graph.input_slots(), recording.inputs, strict=True))
    inputs = Subgraph.behind(recording.graph, [slot]).inputs
    return any(cells[source] < recording.sources.variable_count for source in inputs)


def _selections(recording: Recording) -> set[tuple[int, ...]]:
    """The shapes from which `topk` takes a part."""
    calls = (call for call in recording.graph.calls if call.op is torch.ops.aten.topk.default)
    layouts = ((call.inputs[0], call.outputs[0]) for call in calls)
    return {whole.shape for whole, part in layouts if part and part.shape != whole.shape}


def agree(outputs: object, cache: object, tried: object, tried_cache: object) -> bool:
    """Whether a trial came to what the true step has just returned and stored."""
    form, expected = _contents(outputs, cache)
    tried_form, actual = _contents(tried, tried_cache)
    return form == tried_form and _agree_to_rounding(expected, actual)


def _contents(outputs: Any, cache: object) -> tuple[object, list[torch.Tensor]]:
    fields = {name: "the cache" if value is cache else value for name, value in outputs.items()}
    tensors: list[torch.Tensor] = []
    forms = split(fields, tensors, is_old=callable), split(opened(cache, {}), tensors)
    return (type(outputs), forms), tensors


def _agree_to_rounding(expected: Sequence[torch.Tensor], actual: Sequence[torch.Tensor]) -> bool:
    if [(x.shape, x.dtype) for x in expected] != [(x.shape, x.dtype) for x in actual]:
        return False
    # Models compute some parts in float32, whatever their dtype.
    tolerance = max(
        [2e-5, *(8 * torch.finfo(x.dtype).eps for x in actual if x.is_floating_point())]
    )
    verdicts = []
    for wanted, got in zip(expected, actual, strict=True):
        if wanted is not got:
            error = torch.where(wanted == got, 0, wanted.float() - got.float())
            ordinary = torch.where(wanted.abs() < POISON, wanted.float(), 0)  # not a banned logit
            verdicts.append(error.norm() <= tolerance * ordinary.norm())
    return bool(torch.stack(verdicts).all())
