"""Watches a call instruction by instruction, and tells the ledger what it is about to touch."""

import gc
import inspect
import os
import sys
import threading
import uuid
import warnings
from collections import defaultdict
from collections.abc import Callable
from importlib import import_module
from types import CodeType, FrameType, FunctionType
from typing import Any, Protocol

import torch

from torch_weft.device import memory_stats
from torch_weft.diagnostics import metrics
from torch_weft.diagnostics.events import PACKAGE, TORCH, UNKNOWN_SITE, user_site
from torch_weft.dispatch import rng
from torch_weft.internals.capture_names import (
    LOGS_MESSAGE,
    OPERATOR_TYPES,
    SHOWS_WARNING,
    without_dynamo,
    wrapped_in_cache,
)
from torch_weft.internals.frames import ARE_FRAMES_READABLE, Slots, open_frame
from torch_weft.patches import registry
from torch_weft.replay import bytecode, calls, places, purity, scope, stepping
from torch_weft.replay.bytecode import Action, Step
from torch_weft.replay.ledger import Ledger
from torch_weft.replay.nests import Unreplayable
from torch_weft.replay.objects import ATOMS
from torch_weft.replay.places import Place
from torch_weft.replay.scope import STDLIB, Kind
from torch_weft.replay.stepping import Trace
from torch_weft.replay.surroundings import LOCK_TYPES, Surroundings, draws_on_host
from torch_weft.types import Args, Kwargs

_MAX_PLANS = 20_000
_DEBUGGERS = (STDLIB + "bdb.py", STDLIB + "pdb.py")
_SYNCHRONIZERS = (STDLIB + "threading.py", STDLIB + "queue.py")  # they lock for their callers
_STATISTICS = (memory_stats.__file__, metrics.__file__)
_SEEDS = "it seeds a random generator"


class Observer(Protocol):
    """Takes over the calls whose effects a replay performs itself."""

    def enter(self, frame: FrameType, first: object) -> bool:
        """A method is called on `first`. True if it is not to be watched."""

    def read_groups(self, frame: FrameType, optimizer: object) -> None: ...

    def leave(self, frame: FrameType) -> None: ...


_plans: dict[int, tuple[CodeType, dict[int, Step]]] = {}


def _plan_of(code: CodeType) -> dict[int, Step]:
    if id(code) not in _plans:
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        _plans[id(code)] = (code, bytecode.plan(code))
    return _plans[id(code)][1]


def _variable(code: CodeType, slots: Slots, index: int) -> object:
    """`f_locals` would keep the frame's variables alive."""
    try:
        value = slots[index]
        return value.cell_contents if code.co_varnames[index] in code.co_cellvars else value
    except ValueError:  # a generator has deleted it
        return None


def _arguments(frame: FrameType) -> list[object]:
    """Of a function that is just starting. A generator may have deleted some."""
    code, slots = frame.f_code, open_frame(frame)[1]
    starred = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    count = code.co_argcount + code.co_kwonlyargcount + starred
    return [_variable(code, slots, index) for index in range(count)]


def _names_a_checkpoint(frame: FrameType) -> bool:
    """`checkpoint` tells its calls apart by UUIDs."""
    caller = frame.f_back
    is_pytorchs = caller is not None and caller.f_code.co_filename.startswith(TORCH)
    return frame.f_globals is vars(uuid) and is_pytorchs


def _name_of(function: object) -> str:
    return str(getattr(function, "__name__", ""))


def _is_method_of(function: object, owner: object) -> bool:
    is_bound = getattr(function, "__self__", None) is owner
    return is_bound or getattr(function, "__objclass__", None) is type(owner)


def user_line(frame: FrameType | None) -> str:
    """The user's innermost line within the watched call."""
    return user_site(frame, Tracer.run.__code__) if frame else UNKNOWN_SITE


class Tracer:
    def __init__(self, ledger: Ledger, observer: Observer) -> None:
        self.refusal: Unreplayable | None = None  # once there is one, nothing more is noted
        self.frame: FrameType | None = None  # the one being watched
        self.is_rehearsal = False  # if so, the call is stopped before it changes any state
        self.adds_hooks = False
        self.surroundings = Surroundings()
        self._ledger, self._observer = ledger, observer
        self._root: FrameType | None = None
        self._unwatched: FrameType | None = None  # with all that it calls
        self._thread, self._is_collecting = threading.get_ident(), False
        self._new_code: set[CodeType] = set()
        self._calls_to_c: dict[int, int] = {}  # by the frame's id, the offset of its last one
        # By the frame's id, a cache that it calls, the call's offset and its result's slot.
        self._cache_calls: dict[int, tuple[object, int, int]] = {}
        self._warning_filters = places.warning_filters(warnings)

    @registry.each_time(
        "sys: the thread's trace function, and callbacks of the garbage collector",
        "Until the call returns it notes what is read and written, and `torch.compile` runs its "
        "functions as they are. From Python 3.13 it is tool 4 of `sys.monitoring` meanwhile.",
        when="`torch_weft.compile` watches a call",
    )
    def run(self, function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        if not (ARE_FRAMES_READABLE and stepping.is_available()):
            self.refuse(Unreplayable("this build of Python cannot be watched"))
            return function(*args, **kwargs)
        trace, self._root = self._on_frame, sys._getframe()
        with without_dynamo(), stepping.enabled():
            gc.callbacks[:] = self._before_collection, *gc.callbacks, self._after_collection
            sys.settrace(trace)
            try:
                return function(*args, **kwargs)
            finally:
                was_replaced = sys.gettrace() is not trace
                if not was_replaced:  # else a debugger goes on from here
                    sys.settrace(None)
                gc.callbacks.remove(self._before_collection)
                gc.callbacks.remove(self._after_collection)
                self._root = self.frame = self._unwatched = None
                if was_replaced:
                    self.refuse(Unreplayable(purity.DEBUGGER))

    def refuse(self, reason: Exception) -> None:
        if not isinstance(reason, Unreplayable):
            reason = Unreplayable(f"it does something that cannot be watched ({reason!r})")
        reason.site = reason.site or user_line(self.frame)
        self.refusal = self.refusal or reason.with_traceback(None)
        if self._root is None:
            return
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self._root:
            stepping.release(frame)
            if self.is_rehearsal:  # raising ends the trace, and then these frames unwind
                frame.f_trace = None
            frame = frame.f_back
        if self.is_rehearsal:
            raise reason

    def _before_collection(self, phase: str, _: object) -> None:
        """The finalizers of older garbage are no part of the step, nor are others' callbacks."""
        if phase == "start" and threading.get_ident() == self._thread:
            self._is_collecting = True

    def _after_collection(self, phase: str, _: object) -> None:
        if phase == "stop" and threading.get_ident() == self._thread:
            self._is_collecting = False

    def _on_frame(self, frame: FrameType, event: str, argument: object) -> Trace | None:
        if self._unwatched or self.refusal or self._is_collecting:
            return None
        kind = scope.kind_of(frame.f_code.co_filename)
        try:
            if not scope.is_to_be_watched(frame, kind, self._root):
                if kind is Kind.DEVICE:
                    self._enter_device(frame)
                elif frame.f_code is SHOWS_WARNING:
                    raise Unreplayable("it gives a warning")
                return None
            self.frame = frame
            stepping.follow(frame, trace := self._enter(frame))
        except Exception as error:
            self.refuse(error)
            return None
        return trace

    def _enter_device(self, frame: FrameType) -> None:
        code, caller = frame.f_code, frame.f_back
        if code.co_filename == rng.__file__ and code.co_qualname.startswith("Generator."):
            self._use_generator(code.co_name, *_arguments(frame))
        if caller is not None and caller.f_trace and not self._is_in_c(caller):
            if code.co_filename in _STATISTICS:
                raise Unreplayable("it reads the device's statistics")
            self._ledger.expose(_arguments(frame))

    def _use_generator(self, method: str, generator: Any, *args: object) -> None:
        """One of the device's. A replay moves its stream on, and does nothing else to it."""
        if generator is not rng.default_generator and not self._ledger.is_old(generator):
            return
        if method == "manual_seed" or (method == "set_state" and self._ledger.is_old(args[0])):
            raise Unreplayable(_SEEDS)
        if field := {"initial_seed": "seed", "get_offset": "offset"}.get(method):
            self._ledger.see(Place(getattr, generator.stream, field), f"a generator's {field}")

    def _is_in_c(self, frame: FrameType) -> bool:
        """In Python 3.11 a call's operands are seen two instructions' width ahead of it."""
        return frame.f_lasti - self._calls_to_c.get(id(frame), -8) in (0, 4)

    def _enter(self, frame: FrameType) -> Trace:
        code, ledger = frame.f_code, self._ledger
        function, slots = open_frame(frame)
        ledger.adopt(frame.f_globals, "globals()")
        if not code.co_flags & inspect.CO_OPTIMIZED:
            ledger.new_classes.add(code.co_qualname)
        elif code not in self._new_code or ledger.is_old(function):
            self._note_function(function)
        if code.co_name in ("step", "update_parameters") and code.co_argcount:
            if self._observer.enter(frame, _variable(code, slots, 0)):
                self._unwatched = frame
                return self._trace_of({}, slots)
        elif code.co_name in ("register_hook", "setup_output_hook"):
            self.adds_hooks = True
        elif code is threading.Thread.__init__.__code__:
            raise Unreplayable(purity.NEW_THREAD)
        elif code is LOGS_MESSAGE:
            raise Unreplayable("it logs a message")
        elif code.co_filename in _DEBUGGERS:
            raise Unreplayable(purity.DEBUGGER)
        return self._trace_of(_plan_of(code), slots)

    def _note_function(self, function: FunctionType) -> None:
        ledger, name = self._ledger, function.__qualname__
        if Place(getattr, function, "__code__").identity in ledger.seen:
            return
        if function.__code__.co_filename.startswith(PACKAGE) and not ledger.is_old(function):
            return  # a closure that an unwatched frame has just made
        ledger.adopt(function, name)
        ledger.see(Place(getattr, function, "__code__"), f"the code of {name}", enter=False)
        for defaults in ("__defaults__", "__kwdefaults__"):
            if getattr(function, defaults):
                ledger.see(Place(getattr, function, defaults), f"the defaults of {name}")
        ledger.open(function.__kwdefaults__)
        cells = function.__closure__ or ()
        for variable, cell in zip(function.__code__.co_freevars, cells, strict=True):
            ledger.adopt(cell, variable)

    def _trace_of(self, plan: dict[int, Step], slots: Slots) -> Trace:
        cache_calls, is_silent = self._cache_calls, stepping.CAN_LOSE_EVENTS and bool(plan)

        def trace(frame: FrameType, event: str, argument: object) -> None:
            nonlocal is_silent
            if is_silent and event == "return":
                self.refuse(Unreplayable("a profiler kept Python from showing its instructions"))
            is_silent = False
            if cache_calls and id(frame) in cache_calls:
                self._after_cache_call(frame, event, slots)
            step = plan.get(frame.f_lasti) if event == "opcode" else None
            if step is not None and self.refusal is None:
                operands = []
                for index in step.operands:
                    try:  # noqa: SIM105
                        operands.append(slots[index])
                    except ValueError:  # the gap in a call that is not a method's
                        pass
                try:
                    self.frame = frame
                    _HANDLERS[step.action](self, step, *operands)
                except Exception as error:
                    self.refuse(error)
            elif event == "return":
                self._leave(frame, argument)

        return trace

    def _after_cache_call(self, frame: FrameType, event: str, slots: Slots) -> None:
        cache, offset, slot = self._cache_calls[id(frame)]
        if event == "opcode" and frame.f_lasti - offset in (0, 4):
            return  # the call is yet to be made
        del self._cache_calls[id(frame)]
        if event == "opcode" and self.refusal is None:
            try:
                self._ledger.cached(cache, slots[slot])
            except Exception as error:
                self.refuse(error)

    def _leave(self, frame: FrameType, result: object) -> None:
        self._calls_to_c.pop(id(frame), None)
        caller = self.frame = frame.f_back
        stepping.release(frame)
        frame.f_trace = None  # a generator may outlive the watch
        if frame is self._unwatched:
            self._unwatched = None
        try:
            self._observer.leave(frame)
            if type(result) in ATOMS or caller is None or self.refusal:
                return
            if self._is_in_c(caller):
                self._ledger.expose(result)
        except Exception as error:
            self.refuse(error)

    def _before_write(self, owner: object) -> None:
        if self.is_rehearsal and self._ledger.is_old(owner):
            raise Unreplayable(f"its backward pass changes {self._ledger.label(owner)}")

    # One method for each `Action`

    def _on_attribute(self, step: Step, owner: object) -> None:
        self._ledger.attribute(owner, step.name)
        if step.is_write:
            self._before_write(owner)
            if type(owner) is FrameType:
                raise Unreplayable(purity.DEBUGGER)
        elif step.name == "f_locals" and type(owner) is FrameType and owner.f_trace is None:
            raise Unreplayable("it reads the variables of its callers")
        elif step.name == "param_groups" and self.frame is not None:
            self._observer.read_groups(self.frame, owner)
        elif step.name in ("retain_grad", "register_prehook", "register_hook"):
            self.adds_hooks = True

    def _on_super_attribute(self, step: Step, instance: object) -> None:
        kind = instance if isinstance(instance, type) else type(instance)
        self._ledger.class_attribute(kind, step.name, in_every_base=True)

    def _on_global(self, step: Step) -> None:
        assert self.frame is not None
        namespace, name = self.frame.f_globals, step.name
        if step.is_write:
            self._before_write(namespace)
        self._ledger.see(Place(places.entry, namespace, name), name)
        if name not in namespace:
            self._ledger.see(Place(places.entry, self.frame.f_builtins, name), name)

    def _on_cell(self, step: Step, cell: object) -> None:
        if step.is_write:
            self._before_write(cell)
        if self._ledger.is_old(cell):
            self._ledger.see(Place(getattr, cell, "cell_contents"), step.name)

    def _on_import(self, step: Step) -> None:
        for name in {step.name, step.name.partition(".")[0]}:
            self._ledger.see(Place(places.entry, sys.modules, name), name)

    def _on_item(self, step: Step, *operands: object) -> None:
        *stored, container, key = operands
        if step.is_write:
            self._before_write(container)
            if type(key) is str and self._ledger.is_old(container):
                self._ledger.written.add(Place(places.entry, container, key).identity)
        if step.is_write or type(container) is defaultdict:
            self._ledger.before_insertion(container, key)
        self._ledger.item(container, key)
        if not isinstance(container, dict | list) or type(key) is slice:
            self._ledger.expose((key, *stored) if stored else key)

    def _on_membership(self, step: Step, key: object, container: object) -> None:
        if issubclass(type(container), dict):
            self._ledger.item(container, key)
        else:
            self._on_operator(step, key, container)

    def _on_length(self, step: Step, value: object) -> None:
        if type(value) not in ATOMS:
            self._ledger.length(value)

    def _on_iteration(self, step: Step, *operands: object) -> None:
        for operand in operands:
            self._ledger.open(operand)

    def _on_operator(self, step: Step, *operands: object) -> None:
        if step.is_write and not isinstance(operands[0], torch.Tensor):
            self._before_write(operands[0])
        for operand in operands:
            self._ledger.expose(operand)

    def _on_pattern(self, step: Step, subject: object, kind: object, names: object) -> None:
        positional = getattr(kind, "__match_args__", ())
        self._ledger.expose((subject, names, positional), with_attributes=True)

    def _on_call(self, step: Step, callee: object, *args: object) -> None:
        assert self.frame is not None
        if (callee is import_module or callee is __import__) and args and isinstance(args[0], str):
            self._on_import(step._replace(name=args[0]))
        if issubclass(type(callee), OPERATOR_TYPES) and purity.is_unknown_on_host(callee, args):
            raise Unreplayable(f"it runs {callee} on the host, where it cannot be watched")
        function, arguments = calls.resolve(callee, args)
        if function is None:
            return
        if self.is_rehearsal and calls.changes_first(function, arguments):
            self._before_write(arguments[0])
        if function is os.urandom and _names_a_checkpoint(self.frame):
            return
        if arguments and type(arguments[0]) in LOCK_TYPES and _is_method_of(function, arguments[0]):
            self._use_lock(function.__name__, *arguments)
            return
        module = purity.module_of(function)
        if calls.note_call(self._ledger, function, module, arguments):
            self._calls_to_c[id(self.frame)] = self.frame.f_lasti
        self.surroundings.note_call(function, module, arguments)
        if wrapped_in_cache(function) is not None:
            self._cache_calls[id(self.frame)] = function, self.frame.f_lasti, step.operands.start
        elif module == "_warnings":  # it shows none, unless the filters change
            place = Place(places.warning_filters, warnings)
            self._ledger.expect(place, self._warning_filters, "the filters of warnings")
        elif module.startswith("torch") and draws_on_host(_name_of(function), arguments):
            place = Place(places.generator_state, torch.default_generator)
            self._ledger.see(place, "the state of the CPU's generator")

    def _use_lock(self, method: str, lock: object, *options: object) -> None:
        """A library's lock is taken by each replay too. The program's own is its way to wait."""
        assert self.frame is not None
        if not self._ledger.is_old(lock):
            return
        path = self.frame.f_code.co_filename
        is_plain = method in ("__enter__", "__exit__") or (
            method in ("acquire", "release") and not options
        )
        if not is_plain or scope.kind_of(path) is Kind.USER or path in _SYNCHRONIZERS:
            raise Unreplayable(f"it uses a lock, {self._ledger.label(lock)}")
        self.surroundings.note_lock(lock, method)

    def _on_context(self, step: Step, manager: object) -> None:
        if (enter := getattr(type(manager), "__enter__", None)) is not None:
            self._on_call(step, enter, manager)

    def _on_unknown(self, step: Step) -> None:
        raise Unreplayable(f"it runs an instruction that cannot be watched, {step.name}")

    def _on_spread_call(self, step: Step, callee: object, args: object, *keywords: object) -> None:
        self._on_iteration(step, args, *keywords)
        spread = tuple(args) if isinstance(args, tuple | list) else (args,)
        named = (v for table in keywords if isinstance(table, dict) for v in dict.values(table))
        self._on_call(step, callee, *spread, *named)

    def _on_function(self, step: Step, code: CodeType) -> None:
        self._new_code.add(code)


_HANDLERS = {action: getattr(Tracer, f"_on_{action.name.lower()}") for action in Action}
