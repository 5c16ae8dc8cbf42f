"""Runs a step once, for real, and notes all that a replay must check and do."""

import gc
import operator
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from torch_weft.dispatch import rng
from torch_weft.dispatch.tensors import locate
from torch_weft.internals.torch_names import plain_kernels
from torch_weft.replay import products, state
from torch_weft.replay.ambient import ambient_settings
from torch_weft.replay.history import HistoryWatch
from torch_weft.replay.nests import Form, Unreplayable, is_device_tensor, join, objects_in, split
from torch_weft.replay.optimizers import OptimizerWatch
from torch_weft.replay.recording import Recording, number_cells
from torch_weft.replay.sources import Sources, cells_of
from torch_weft.replay.state import Seen
from torch_weft.replay.usage import Usage
from torch_weft.runtime.buffers import Buffer, allocate
from torch_weft.runtime.session import session
from torch_weft.types import Args, Kwargs


class _Nest(NamedTuple):
    form: Form
    tensors: list[torch.Tensor]

    @classmethod
    def of(cls, value: object) -> "_Nest":
        tensors: list[torch.Tensor] = []
        return cls(split(value, tensors), tensors)

    def describes(self, value: object) -> bool:
        now = _Nest.of(value)
        return now.form == self.form and all(map(operator.is_, now.tensors, self.tensors))


class Recorder:
    """One attempt. `result` is valid whether or not a recording comes of it."""

    def __init__(
        self, function: Callable[..., object], usage: Usage | None, variable_places: set[Hashable]
    ) -> None:
        self._function, self._usage, self._variable_places = function, usage, variable_places
        self._interruption: str | None = None
        self._must_retry = False
        self._optimizers = OptimizerWatch(lift_rates=usage is not None and not usage.reads_rates)
        self.saw_new_code = False  # if so, it may have read state that was not watched
        self.result: object = None

    def record(self, args: Args, kwargs: Kwargs) -> Recording:
        try:
            self._begin(args, kwargs)
            with self._history.watching():
                self._run(args, kwargs)
            with session.lock:
                if self._interruption:
                    raise (Incomplete if self._must_retry else Unreplayable)(self._interruption)
                return self._conclude(args, kwargs)
        finally:
            session.end_capture(self._interrupt)

    def _begin(self, args: Args, kwargs: Kwargs) -> None:
        try:
            with session.lock:
                session.cut("a compiled function was called")
                self._prepare(args, kwargs)
                self._tape = session.begin_capture(self._interrupt)
        except Unreplayable:
            self.result = self._function(*args, **kwargs)
            raise

    def _interrupt(self, reason: str) -> None:
        self._interruption = self._interruption or reason
        if self._usage is not None and self._optimizers.has_lifted_rate_here():
            self._usage.reads_rates = self._must_retry = True
        session.end_capture(self._interrupt)

    def _prepare(self, args: Args, kwargs: Kwargs) -> None:
        self._arguments = _Nest.of((args, kwargs))
        self._tensors = list(self._arguments.tensors)
        seen, names = {}, None
        if self._usage is not None:
            names = self._usage.attributes
            attached = [state.attachments(tensor, names) for tensor in self._tensors]
            objects = (*objects_in(self._arguments.form), *filter(None, attached))
            roots = [("an argument", value) for value in objects]
            label = getattr(self._function, "__name__", "self")
            stop_at = frozenset(self._variable_places)
            seen = state.snapshot([(label, self._function), *roots], self._usage, stop_at)
        self._watched = [s for key, s in seen.items() if key not in self._variable_places]
        self._variables = [
            (s, _Nest.of(s.value)) for key, s in seen.items() if key in self._variable_places
        ]
        for variable, nest in self._variables:
            if any(True for _ in objects_in(nest.form)):
                raise Unreplayable(f"{variable.label} changes, and holds more than tensors")
            self._tensors += nest.tensors
        variable_count = len(self._tensors)
        fixed = {id(s.value): s.value for s in self._watched if is_device_tensor(s.value)}
        self._fixed = list(fixed.values())
        self._tensors += self._fixed
        if any(t.numel() and not t.untyped_storage().nbytes() for t in self._tensors):
            raise Unreplayable("it reaches a tensor whose storage is freed, as under FSDP")
        self._sources = Sources(self._tensors, variable_count, names)
        self._locations = [locate(tensor) for tensor in self._tensors]
        self._sizes = self._storage_sizes()
        self._history = HistoryWatch(self._tensors)
        self._settings = ambient_settings()
        self._stream_start = (rng.default_stream.seed, rng.default_stream.offset)
        self._grads = [self._tensors[index].grad for index in self._sources.leaves]
        with plain_kernels():
            for cell in cells_of(self._tensors):
                if cell.buffer is None:  # so that it is an input, whatever is written to it later
                    cell.hold(Buffer(cell.layout, tensor=allocate(cell.layout).zero_()))

    def _storage_sizes(self) -> list[int]:
        return [cell.layout.nbytes for cell, _, _ in self._locations]

    def _run(self, args: Args, kwargs: Kwargs) -> None:
        usage = self._usage
        if usage is None:
            self.result = self._function(*args, **kwargs)
            return
        size, randomness = usage.size, state.host_randomness()
        usage.on_schedule = self._optimizers.on_schedule
        try:
            with self._optimizers.watching(), usage.observing():
                self.result = self._function(*args, **kwargs)
        finally:
            usage.on_schedule = None
        if state.host_randomness() != randomness:
            raise Unreplayable("it draws random numbers on the host")
        self.saw_new_code = usage.size != size

    def _conclude(self, args: Args, kwargs: Kwargs) -> Recording:
        tape, watched = self._tape, self._unchanged_places()
        self._refuse_other_changes(args, kwargs)

        made: list[torch.Tensor] = []
        result_form = split(self.result, made)
        if any(tensor.grad_fn for tensor in made):
            made = [self._history.without_history(tensor) for tensor in made]
            self.result = join(result_form, iter(made))
        rebound = self._rebound_variables(made)
        assigned = self._assigned_attributes(made)
        for tensor in made:
            self._history.without_history(tensor)

        cells = [cell for cell, _, _ in self._locations]
        source_count = len(cells)
        starts = [offset for _, _, offset in self._locations]
        described = products.describe(made, self._tensors, cells, starts)
        for cell in cells[source_count:]:
            if not cell.is_pending:  # uploaded or uninitialised: have the program make it
                tape.make_pending(cell)
        new_cell_count = len(cells) - source_count
        if not set(tape.pending_cells()) <= set(cells):
            gc.collect()
        segment = tape.segment()

        other_cells, inputs, targets = number_cells(tape, segment, cells, source_count)
        input_of = {number: entry.slot for number, entry in zip(inputs, tape.inputs, strict=True)}
        self._sources.allow_slides(segment, input_of, set(targets), {p.cell for p in described})

        stream = rng.default_stream
        if stream.seed != self._stream_start[0]:
            raise Unreplayable("it seeds the random generator")
        start = rng.Stream(*self._stream_start).advance(0)
        own = {s for s, draw in tape.draws.items() if getattr(draw, "func", None) == stream.advance}
        return Recording(
            watched=watched,
            variables=[(seen._replace(value=None), nest.form) for seen, nest in self._variables],
            fixed_tensors=self._fixed,
            sources=self._sources,
            graph=segment.graph,
            scalars=segment.scalars,
            sites=segment.sites,
            inputs=inputs,
            targets=targets,
            new_cell_count=new_cell_count,
            other_cells=other_cells,
            effects=[
                *self._optimizers.effects,
                *(e for e in tape.draws.items() if e[0] not in own),
            ],
            stream_start=self._stream_start,
            stream_draws={s: (int(segment.scalars[s][-1]) - start) % (1 << 64) for s in own},
            stream_advance=(stream.offset - self._stream_start[1]) % (1 << 64),
            products=described,
            result_form=result_form,
            rebound=rebound,
            assigned=assigned,
        )

    def _unchanged_places(self) -> list[Seen]:
        watched = [s for s in self._watched if s.place.identity not in self._optimizers.handled]
        changed = [seen for seen in watched if state.has_changed(seen)]
        for seen in changed:
            if not rebinds_tensors(seen):
                raise Unreplayable(f"it changes {seen.label}")
        if changed:
            self._variable_places.update(seen.place.identity for seen in changed)
            raise Incomplete(f"it rebinds {changed[0].label}")
        return watched

    def _refuse_other_changes(self, args: Args, kwargs: Kwargs) -> None:
        if not self._arguments.describes((args, kwargs)):
            raise Unreplayable("it changes a container among its arguments")
        if not self._sources.have_same_attachments(self._tensors):
            raise Unreplayable("it changes the attributes or hooks of an argument")
        if self._storage_sizes() != self._sizes:
            raise Unreplayable("it resizes the storage of a tensor that it did not make")
        if ambient_settings() != self._settings:
            raise Unreplayable("it leaves the grad mode, autocast or a default changed")
        self._history.check_sources()

    def _rebound_variables(self, made: list[torch.Tensor]) -> list[tuple[int, Form]]:
        rebound = []
        for number, (seen, nest) in enumerate(self._variables):
            now = seen.place.read(seen.place.owner, seen.place.key)
            if now is not seen.value:
                rebound.append((number, split(now, made)))
            elif not nest.describes(now):
                raise Unreplayable(f"it changes {seen.label}")
        return rebound

    def _assigned_attributes(self, made: list[torch.Tensor]) -> list[tuple[int, str, bool]]:
        assigned = []
        for index, tensor in enumerate(self._tensors):
            if locate(tensor) != self._locations[index]:
                assigned.append((index, "data", True))
                made.append(tensor.detach())
        for index, before in zip(self._sources.leaves, self._grads, strict=True):
            if (grad := self._tensors[index].grad) is not before:
                if grad is not None and not is_device_tensor(grad):
                    raise Unreplayable("a gradient is sparse")
                assigned.append((index, "grad", grad is not None))
                made += [] if grad is None else [grad]
        return assigned


class Incomplete(Unreplayable):
    """This recording taught something that the next one needs."""


def rebinds_tensors(seen: Seen) -> bool:
    """Whether a place that changed holds weft tensors, or did, and else only plain values."""
    tensors: list[torch.Tensor] = []
    try:
        form = split((seen.value, seen.place.read(seen.place.owner, seen.place.key)), tensors)
    except (LookupError, AttributeError, ValueError):
        return False
    return (
        bool(tensors) and not any(True for _ in objects_in(form)) and seen.place.writer is not None
    )
