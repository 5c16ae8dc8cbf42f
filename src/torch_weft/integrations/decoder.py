"""Replays a model's decoding step with a padded cache, where nobody can tell.

The user did not ask for replay, so the model's Python takes effect only in true steps, once each.
A true step is watched. If it does nothing but compute, the padded step is rehearsed on a copy of
the cache. If the two agree, the rehearsal is replayed while all that either has read is unchanged.
"""

import dataclasses
import math
import threading
import weakref

import torch

from torch_weft.diagnostics import events
from torch_weft.diagnostics.metrics import counters
from torch_weft.integrations import padded_cache
from torch_weft.integrations.decoding_trials import DISAGREES, learn, trial
from torch_weft.integrations.padded_cache import Parts, Step
from torch_weft.internals.capture_names import versions_of
from torch_weft.replay.ambient import ambient_settings, must_see_operators
from torch_weft.replay.lifetime import Held, alive
from torch_weft.replay.nests import Unreplayable, split
from torch_weft.replay.replay import AS_IT_IS, DUE, MISS, Replay
from torch_weft.replay.stepping import is_debugged
from torch_weft.scheduling.session import session

_MAX_VARIANTS = 16
_PAUSES = (0, 0, 16, 128, 1024, 4096)  # in steps, by the number of setbacks since the last replay


@dataclasses.dataclass(eq=False)
class _Variant:
    """A replay, and what it has been compared with a true step for."""

    signature: object
    replay: Replay
    # A model may treat long texts otherwise. It agrees at the padded length, so from here up.
    least_width: float = math.inf
    versions: list[int] = dataclasses.field(default_factory=list)  # a weight of 0 may hide padding

    def __post_init__(self) -> None:
        self.versions_now = versions_of(self.replay.recording.fixed_tensors)
        self.only_appends = padded_cache.only_appends(self.replay.recording.graph)

    def is_proven_for(self, step: Step) -> bool:
        return step.width >= self.least_width and self.versions == self.versions_now()

    def is_slower_for_now(self) -> bool:
        """The interpreter is slower than the model's own Python, where that runs directly."""
        with session.lock:
            return session.prefers_aten and self.replay.awaits_program()

    def run(self, parts: Parts, is_guarded: bool = True) -> object:
        tensors: list[torch.Tensor] = []
        split(parts, tensors)
        with session.lock:
            session.end_sequence("a decoding step began")
            result = self.replay.run(tensors, (), {}, is_guarded)
        return MISS if result is AS_IT_IS else result


def _signature(step: Step) -> object:
    return step.room, ambient_settings(), split(step.parts(), [])


class Decoder:
    """Of one model, which it does not keep alive."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._variants: list[Held[_Variant]] = []  # the last one used comes first
        self._model = weakref.ref(model)
        self._learning = threading.Lock()
        self._setbacks = self._pause = 0
        self._last: object = None  # the outline of the last step, if that was replayed

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A saved or copied model has no trace of it."""
        return type(None), ()

    def serves(self, model: torch.nn.Module) -> bool:
        return self._model() is model

    def __call__(self, model: torch.nn.Module, /, *args: object, **inputs: object) -> object:
        is_traced = torch.compiler.is_compiling() or is_debugged() or torch.is_grad_enabled()
        step = None if args or is_traced or must_see_operators(is_pure=False) else Step.of(inputs)
        if step is not None:
            if (outputs := self._replay_ahead(step)) is not MISS:
                return outputs
            signature = _signature(step)
            if (outputs := self._replay(model, step, signature)) is not MISS:
                return outputs
        padded_cache.unpad(padded_cache.cache_among(inputs))
        self._pause -= 1
        if step is None or step.fills_its_room or self._pause >= 0:
            return model(*args, **inputs)
        if not self._learning.acquire(blocking=False):
            return model(**inputs)
        try:
            return self._learn(model, step, signature)
        finally:
            self._learning.release()

    def _replay_ahead(self, step: Step) -> object:
        """Launch the last step's replay again, and see that it applies while the device works.

        If it does not, it has only written to the padding, which the true step overwrites.
        """
        variant, last, self._last = next(iter(alive(self._variants)), None), self._last, None
        is_next = last is not None and last == step.outline() and step.is_padded_already
        if not (is_next and variant and variant.only_appends):
            return MISS
        result = variant.run(parts := step.padded(), is_guarded=False)
        if result is MISS or result is DUE:
            return MISS
        is_alike = variant.signature == _signature(step) and variant.is_proven_for(step)
        if not (is_alike and variant.replay.guard.holds()):
            counters.replays -= 1
            return MISS
        return self._finish(step, parts, result)

    def _finish(self, step: Step, parts: Parts, result: object) -> object:
        self._setbacks = self._pause = 0
        self._last = step.outline()
        return step.finish(parts, result)

    def _replay(self, model: torch.nn.Module, step: Step, signature: object) -> object:
        for variant in [v for v in alive(self._variants) if v.signature == signature]:
            if variant.is_slower_for_now() and variant.replay.guard.holds():
                padded_cache.unpad(step.cache)
                return model(**step.inputs)
            is_proven = variant.is_proven_for(step)
            if not (is_proven and step.is_padded_already) and not variant.replay.guard.holds():
                continue  # before the cache is copied in vain
            if is_proven:
                parts = step.padded()
                if (result := variant.run(parts)) is MISS:
                    continue
                if result is not DUE:
                    self._variants = sorted(self._variants, key=lambda x: x.item is not variant)
                    return self._finish(step, parts, result)
                variant.replay.postpone_recheck()
            if (outputs := self._compare(model, step, variant)) is not MISS:
                return outputs
        return MISS

    def _compare(self, model: torch.nn.Module, step: Step, variant: _Variant) -> object:
        """Take a true step, and see that the replay would have done as well."""
        parts = step.padded_for_trial()
        try:
            with trial():
                while (result := variant.run(parts)) is DUE:
                    variant.replay.postpone_recheck()
        except Unreplayable as failure:
            self._give_up(str(failure), variant)
            return MISS
        if result is MISS:
            return MISS
        padded_cache.unpad(step.cache)
        outputs = model(**step.inputs)
        if step.agrees(outputs, parts, result):
            variant.least_width = min(variant.least_width, step.width)
            variant.versions = variant.versions_now()
        else:
            self._give_up(DISAGREES, variant)
        return outputs

    def _learn(self, model: torch.nn.Module, step: Step, signature: object) -> object:
        outputs, replay = learn(model, step)
        if isinstance(replay, str):
            self._give_up(replay)
        else:
            self._keep(_Variant(signature, replay))
            self._set_back()  # until it is replayed: what it reads may change at every step
        return outputs

    def _keep(self, variant: _Variant) -> None:
        replay = variant.replay
        held = Held(variant, replay.recording.dependencies, replay.device_parts())
        self._variants = [held, *(x for x in self._variants if x.item)][:_MAX_VARIANTS]

    def _give_up(self, reason: str, variant: _Variant | None = None) -> None:
        self._variants = [held for held in self._variants if held.item is not variant]
        counters.uncaptured[reason] += 1
        events.note("capture", f"generate() runs uncaptured: {reason}")
        self._setbacks = max(self._setbacks, 1)
        self._set_back()

    def _set_back(self) -> None:
        self._setbacks = min(self._setbacks + 1, len(_PAUSES) - 1)
        self._pause = _PAUSES[self._setbacks]
