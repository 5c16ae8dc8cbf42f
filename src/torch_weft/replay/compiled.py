"""`torch_weft.compile`: when to record, when to replay, and when to just call the function."""

import collections
import functools
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeVar, cast

import torch

from torch_weft.replay.ambient import ambient_settings, must_see_operators
from torch_weft.replay.nests import Unreplayable, split
from torch_weft.replay.recorder import Incomplete, Recorder, rebinds_tensors
from torch_weft.replay.recording import Recording
from torch_weft.replay.replay import MISS, Replay, check_agreement
from torch_weft.replay.state import StateGuard
from torch_weft.replay.usage import Usage
from torch_weft.runtime import events
from torch_weft.runtime.metrics import counters
from torch_weft.runtime.session import session
from torch_weft.types import Args, Kwargs

F = TypeVar("F", bound=Callable[..., object])
_Entry = TypeVar("_Entry")

_MAX_SIGNATURES = 32
_MAX_VARIANTS = 4  # per signature
_RECORDINGS_BEFORE_PAUSE = 8  # in a row, with no replay to show for them
_EVERY_SIGNATURE = None
_FIRST_PAUSE = 8  # calls; it doubles each time


class UncapturedWarning(UserWarning):
    """A compiled function runs without replay. Its results are right, and come more slowly."""


@dataclass
class _Pause:
    reason: str
    length: int
    calls_left: int


class CompiledFunction:
    """With `is_pure`, the function is trusted to depend on its arguments alone."""

    _is_learning = False

    def __init__(self, function: Callable[..., object], is_pure: bool = False) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._usage = None if is_pure else Usage()
        self._is_warm = False
        self._variable_places: set[Hashable] = set()
        self._last_changed_place: Hashable = None
        self._replays: collections.OrderedDict[Hashable, list[Replay]] = collections.OrderedDict()
        self._drafts: collections.OrderedDict[Hashable, list[Recording]] = collections.OrderedDict()
        self._pauses: collections.OrderedDict[Hashable, _Pause] = collections.OrderedDict()
        self._fruitless = 0
        self._has_warned = False

    def __getstate__(self) -> dict[str, object]:
        """A copy learns anew: recordings hold code, programs and the original's tensors."""
        given = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return {**given, "_function": self._function, "_is_pure": self._usage is None}

    def __setstate__(self, state: Kwargs) -> None:
        CompiledFunction.__init__(self, state["_function"], state.get("_is_pure", False))
        vars(self).update(item for item in state.items() if not item[0].startswith("_"))

    def __get__(self, instance: object, owner: object = None) -> object:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling() or must_see_operators(is_pure=self._usage is None):
            return self._function(*args, **kwargs)
        tensors: list[torch.Tensor] = []
        form = split((args, kwargs) if kwargs else args, tensors)
        signature = (form, ambient_settings(), *[(t.shape, t.dtype) for t in tensors])
        with session.lock:
            if replays := self._replays.get(signature):
                session.cut_if_begun("a compiled function was called")
                for replay in replays:
                    if (result := replay.run(tensors)) is not MISS:
                        self._fruitless = 0
                        return result
        if self._is_learning:  # in another thread, or in a call further up this stack
            return self._function(*args, **kwargs)
        try:
            self._is_learning = True
            return self._learn(signature, args, kwargs)
        finally:
            self._is_learning = False

    def _learn(self, signature: Hashable, args: Args, kwargs: Kwargs) -> object:
        if not self._is_warm:
            return self._warm_up(args, kwargs)
        for pause in (self._pauses.get(signature), self._pauses.get(_EVERY_SIGNATURE)):
            if pause is not None and pause.calls_left:
                pause.calls_left -= 1
                counters.uncaptured[pause.reason] += 1
                return self._function(*args, **kwargs)
        return self._record(signature, args, kwargs)

    def _warm_up(self, args: Args, kwargs: Kwargs) -> object:
        """The first call creates state, such as an optimizer's, and shows what code runs."""
        self._is_warm = True
        if self._usage is None:
            return self._function(*args, **kwargs)
        with self._usage.observing():
            return self._function(*args, **kwargs)

    def _record(self, signature: Hashable, args: Args, kwargs: Kwargs) -> object:
        drafts = self._drafts.pop(signature, [])
        guards = [StateGuard(draft.watched) for draft in drafts]
        drafts = [draft for draft, guard in zip(drafts, guards, strict=True) if guard.holds()]
        guards += [replay.guard for replay in self._replays.get(signature, ())]
        reason = "its arguments change in shape, dtype or Python value from call to call"
        occasion = "to confirm the last recording" if drafts else "for new arguments"
        if guards and (change := guards[0].first_change()):
            reason, occasion = f"{change.label} changes between calls", f"as {change.label} changed"
            if change.place.identity == self._last_changed_place and rebinds_tensors(change):
                self._variable_places.add(change.place.identity)
            self._last_changed_place = change.place.identity
        events.note("capture", f"recorded {occasion}")
        counters.captures += 1
        self._fruitless += 1

        recorder = Recorder(self._function, self._usage, self._variable_places)
        try:
            recording = recorder.record(args, kwargs)
            draft = next((d for d in drafts if d.starts_like(recording)), None)
            drafts = [other for other in drafts if other is not draft]
            if draft is None or recorder.saw_new_code:
                drafts = [recording, *drafts[: _MAX_VARIANTS - 1]]
            else:
                with session.lock:
                    check_agreement(draft, recording)
                    self._keep(signature, draft, recording)
            _remember(self._drafts, signature, drafts)
        except Incomplete as lesson:
            reason = str(lesson)
        except Unreplayable as obstacle:
            reason = str(obstacle)
            # It may be a one-off: DDP reads the host in its second step only, and where a replay
            # exists, the step may just have switched a module back to train().
            if signature not in self._replays and (self._fruitless > 1 or self._pauses):
                self._pause(signature, reason)
        if self._fruitless >= _RECORDINGS_BEFORE_PAUSE:
            self._pause(_EVERY_SIGNATURE, reason)
        result = recorder.result
        del recorder  # it keeps last step's tensors alive
        session.end_step("a compiled function returned")
        return result

    def _keep(self, signature: Hashable, draft: Recording, recording: Recording) -> None:
        # From one start, a step that sets the generator looks just like one that does not.
        same_start = bool(recording.stream_draws) and draft.stream_start == recording.stream_start
        try:
            replay = Replay(recording, needs_same_stream=same_start)
        except Exception as error:
            raise Unreplayable(f"its program does not compile: {error}") from error
        others = self._replays.get(signature, [])[: _MAX_VARIANTS - 1]
        _remember(self._replays, signature, [replay, *others])

    def _pause(self, signature: Hashable, reason: str) -> None:
        """Recording costs more than a plain call, so leave it for a while."""
        length = 2 * self._pauses[signature].length if signature in self._pauses else _FIRST_PAUSE
        _remember(self._pauses, signature, _Pause(reason, length, calls_left=length))
        self._fruitless = 0
        counters.uncaptured[reason] += 1
        events.note("capture", f"runs uncaptured: {reason}")
        if not self._has_warned:
            self._has_warned = True
            name = getattr(self._function, "__name__", type(self._function).__name__)
            message = f"weft runs {name} without replay: {reason}"
            warnings.warn(message, UncapturedWarning, stacklevel=5)


def _remember(
    table: collections.OrderedDict[Hashable, _Entry], key: Hashable, value: _Entry
) -> None:
    table[key] = value
    table.move_to_end(key)
    if len(table) > _MAX_SIGNATURES:
        table.popitem(last=False)


def compile(function: F) -> F:
    """Record `function`, or a module, per input signature, then replay it as one program.

    A module comes back as an object of its own class that shares all of its state.
    """
    if isinstance(function, torch.nn.Module):
        return cast(F, _compile_module(function))
    if not callable(function):
        raise TypeError(f"compile takes a function or a module, not {type(function).__name__}")
    return cast(F, CompiledFunction(function))


# Saved models have this name for it, and `torch.serialization.safe_globals` goes by the name.
compile.__module__ = "torch_weft.capture.compiled"


def _compile_module(module: torch.nn.Module) -> torch.nn.Module:
    call = CompiledFunction(module)
    members = {
        "__call__": staticmethod(call),
        "__reduce_ex__": lambda self, protocol: (compile, (module,)),
        "__module__": type(module).__module__,
    }
    twin: torch.nn.Module = object.__new__(type(type(module).__name__, (type(module),), members))
    object.__setattr__(twin, "__dict__", vars(module))
    return twin
