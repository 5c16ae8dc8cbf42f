"""State that a step reads or changes without naming it: a replay must never miss it."""

import contextlib
import gc
import threading
import types
import weakref

import pytest
import torch

import torch_weft
from tests.replay.outcomes import assert_replays_like_cpu, assert_runs_uncaptured

pytestmark = pytest.mark.filterwarnings("error::torch_weft.UncapturedWarning")


def vector(device):
    return torch.tensor([1.0, 2.0]).to(device)


class Holder:
    scale = 1.0


# Each takes a weight and a function that gives a scale. It returns what the step computes from its
# argument, and hides the scale somewhere along the way.
def in_a_hook(weight, scale):
    weight.register_hook(lambda grad: grad * scale())
    return lambda x: x


def in_a_hook_after_accumulation(weight, scale):
    def hook(leaf):
        leaf.grad.mul_(scale())

    weight.register_post_accumulate_grad_hook(hook)
    return lambda x: x


def in_a_backward_method(weight, scale):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * scale()

    return lambda x: x * Scaled.apply(weight)


def in_a_property(weight, scale):
    owner = type("Owner", (), {"factor": property(lambda self: scale())})()
    return lambda x: x * owner.factor


def in_an_operator(weight, scale):
    class Owner:
        def __mul__(self, x):
            return x * scale()

    owner = Owner()
    return lambda x: owner * x


def in_another_compiled_function(weight, scale):
    return torch_weft.compile(lambda x: x * scale())


def on_a_tensor(weight, scale):
    weight.factor = scale
    return lambda x: x * weight.factor()


def behind_a_weak_reference(weight, scale):
    reference = weakref.ref(scale)
    return lambda x: x * reference()()


def in_a_set(weight, scale):
    members = {scale}
    return lambda x: x * sum(member() for member in members)


def in_a_key(weight, scale):
    table = {scale: None}
    return lambda x: x * sum(key() for key in table)


def in_a_thread_local(weight, scale):
    local = threading.local()
    local.factor = scale
    return lambda x: x * local.factor()


def gradients(device, compile, prepare):
    """`prepare(weight)` gives the step's function, and a change to make once it replays."""
    weight = vector(device).requires_grad_()
    compute, change = prepare(weight)
    step = compile(lambda x: torch.autograd.backward((compute(x) * weight).sum()))
    found = []
    for index in range(7):
        if index == 5:
            change()
        weight.grad = None
        step(vector(device))
        found.append(weight.grad)
    return found


@pytest.mark.parametrize(
    "hide",
    [
        in_a_hook,
        in_a_hook_after_accumulation,
        in_a_backward_method,
        in_a_property,
        in_an_operator,
        in_another_compiled_function,
        on_a_tensor,
        behind_a_weak_reference,
        in_a_set,
        in_a_key,
        in_a_thread_local,
    ],
)
def test_a_value_changes(hide):
    def prepare(weight):
        state = types.SimpleNamespace(value=1.0)
        state.read = lambda: state.value
        return hide(weight, state.read), lambda: setattr(state, "value", 3.0)

    assert_replays_like_cpu(lambda *how: gradients(*how, prepare), at_least=1)


def a_hook_is_added(weight):
    return (lambda x: x), lambda: weight.register_hook(torch.neg)


def a_hook_is_removed(weight):
    return (lambda x: x), weight.register_hook(torch.neg).remove


def a_tensor_gets_an_attribute(weight):
    return (lambda x: x * getattr(weight, "scale", 1)), lambda: setattr(weight, "scale", 3)


def an_attribute_hides_that_of_the_class(weight):
    owner = Holder()
    return (lambda x: x * owner.scale), lambda: setattr(owner, "scale", 3)


def an_object_changes_class(weight):
    owner, other = Holder(), type("Other", (), {"scale": 3})
    return (lambda x: x * owner.scale), lambda: setattr(owner, "__class__", other)


def a_global_hides_a_builtin(weight):
    namespace = {}
    return eval("lambda x: x * abs(-2)", namespace), lambda: namespace.update(abs=float)


@pytest.mark.parametrize(
    "prepare",
    [
        a_hook_is_added,
        a_hook_is_removed,
        a_tensor_gets_an_attribute,
        an_attribute_hides_that_of_the_class,
        an_object_changes_class,
        a_global_hides_a_builtin,
    ],
)
def test_something_comes_or_goes(prepare):
    assert_replays_like_cpu(lambda *how: gradients(*how, prepare), at_least=1)


def test_attributes_and_hooks_of_an_argument():
    def program(device, compile):
        step, found = compile(lambda x: (x * x * x.scale).sum().backward()), []
        for index in range(8):
            x = vector(device).requires_grad_()
            x.scale, x.unread = 3 if index == 5 else 1, index
            if index == 7:
                x.register_hook(torch.neg)
            step(x)
            found.append(x.grad)
        return found

    assert_replays_like_cpu(program)


def test_hooks_on_saved_tensors_around_the_call():
    def program(device, compile):
        weight = vector(device).requires_grad_()
        step = compile(lambda x: (weight * x).sum().backward())
        for index in range(7):
            hooks = torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.clone)
            with hooks if index == 6 else contextlib.nullcontext():
                step(vector(device))
        return weight.grad

    assert_replays_like_cpu(program)


def test_results_are_views_and_inference_tensors_where_the_functions_are():
    def program(device, compile):
        step, found = compile(lambda x: (x[1:], torch.inference_mode()(torch.neg)(x))), []
        for _ in range(6):
            view, negated = step(x := vector(device))
            view.add_(1)
            found += [x, x._version, view._base is x, negated.is_inference()]
        return found

    assert_replays_like_cpu(program)


def test_history_that_the_step_leaves_alone_does_not_prevent_replay():
    def program(device, compile):
        weight = vector(device).requires_grad_()
        step = compile(lambda x: torch.autograd.grad((x * x).sum(), x))
        return [step(weight * index) for index in range(6)]

    assert_replays_like_cpu(program)


def tagged(x):
    (result := x.detach() * 2).tag = "kept"
    return result


def freeing(x):
    x.untyped_storage().resize_(0)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: (x * x).sum().backward(), "reaches work that was done before the call"),
        (lambda x: x.mul_(3).shape, "whose history autograd still needs"),
        (tagged, "gives a new tensor attributes"),
        (lambda x: setattr(x, "tag", "set"), "attributes or hooks of an argument"),
        (freeing, "resizes the storage"),
        (lambda x: torch.set_grad_enabled(False) and None, "leaves the grad mode"),
    ],
)
def test_what_a_replay_could_not_do(function, reason):
    def program(device, compile):
        step, weight, found = compile(function), vector(device).requires_grad_(), []
        for index in range(7):
            with torch.enable_grad():
                result = step(x := weight * (2 if index < 5 else 3))
                found += [torch.is_grad_enabled(), x.untyped_storage().nbytes()]
                found += [getattr(value, "tag", None) for value in (x, result)]
            if weight.grad is None:
                found += torch.autograd.grad(x, weight, vector(device))
        return found, weight.grad

    assert_runs_uncaptured(program, reason)


def test_a_callback_of_the_collector_is_no_part_of_the_step():
    phases = []

    def note(phase, _):
        phases.append(phase)

    @torch_weft.compile
    def step(x):
        garbage = [[] for _ in range(2 * threshold)]
        return x * len(garbage)

    before, threshold = gc.get_threshold(), 100
    gc.callbacks.append(note)
    gc.set_threshold(threshold)
    try:
        results = [step(vector("weft")).tolist() for _ in range(8)]
    finally:
        gc.set_threshold(*before)
        gc.callbacks.remove(note)
    assert results == [[200, 400]] * 8
    assert phases and torch_weft.metrics().replays
