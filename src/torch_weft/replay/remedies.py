"""What to do about each reason why a compiled function is not replayed."""

import re

# The first whose pattern is found in the reason applies.
_REMEDIES = {
    r"read on the host|reads? the host": "Return the tensor, and read it outside the function.",
    r"^its arguments change": (
        "Pad the tensors to a few fixed shapes, and pass a number that changes as a 0-dim weft "
        "tensor."
    ),
    r"changes between calls|a number in it changes|changes, and holds": (
        "Keep that value in a weft tensor, and update it in place or pass it in."
    ),
    r"debugger|profiler": "Judge its speed in a run without that tool.",
    r"may have been stale": "Take `compile` off this function, and please report this as a bug.",
    r"autograd|backward pass": (
        "Compile the whole step, with its forward pass and backward() inside, and detach what it "
        "carries over from earlier steps."
    ),
    r"random|generator|iterator": "Seed and draw outside the function, and pass the values in.",
    r"too large to check|than can be checked|nor on the device": (
        "Keep that data in a dense tensor on the device."
    ),
    r"another thread used": "Let the first three calls finish before other threads use the device.",
    r"build of Python|an instruction|sparse|does not compile|FSDP|same Python state|cannot see": (
        'Use torch.compile(backend="weft") here, or compile a smaller part of the step.'
    ),
}
_OTHERWISE = "Do that outside the compiled function, and pass in what it needs."


def remedy_for(reason: str) -> str:
    fitting = (remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, reason))
    return next(fitting, _OTHERWISE)
