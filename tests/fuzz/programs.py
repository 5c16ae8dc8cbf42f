"""Programs over a pool of tensors. An instruction is a name and a few arbitrary integers, which it
interprets in the light of the pool, so any list of instructions is a program.

Values stay small whole numbers or wrap, so the devices must agree exactly.
"""

import copy
import itertools
import warnings

import torch

import torch_weft
from tests.helpers import MODES

INSTRUCTIONS = {}
ARGUMENTS = 5
DTYPES = (torch.int64, torch.int32, torch.float64)
MAX_ELEMENTS = 400


def instruction(function):
    INSTRUCTIONS[function.__name__] = function
    return function


class Pool:
    """`variation` changes the scalars and offsets of a program, and nothing else.

    With `switches`, the program also changes the device's mode, so that each speed meets the
    buffers that the others leave.
    """

    def __init__(self, device, variation=0, tensors=None, switches=False):
        self.device, self.variation, self.switches = device, variation, switches
        self.tensors = list(
            tensors or [self.fresh((4, 6), DTYPES[0]), self.fresh((2, 3, 4), DTYPES[2])]
        )
        self.log = []

    def fresh(self, shape, dtype):
        count = torch.Size(shape).numel()
        values = (torch.arange(count) * 7 + self.variation) % 11 - 5
        return values.to(dtype).view(shape).to(self.device, copy=True)

    def pick(self, choice):
        return self.tensors[-1 - choice % len(self.tensors)]

    def scalar(self, choice):
        return (choice + self.variation) % 5 - 2

    def add(self, tensor):
        if tensor.numel() <= MAX_ELEMENTS and tensor.ndim <= 5:
            self.tensors.append(tensor)

    def run(self, program):
        for name, *arguments in program:
            if self.switches and self.device == "weft" and sum(arguments) % 3 == 0:
                mode = list(MODES.values())[arguments[0] % len(MODES)]
                torch_weft.configure(**{"interpreter": "auto"} | mode)
            try:
                INSTRUCTIONS[name](self, *arguments)
            except (RuntimeError, IndexError) as error:
                self.log.append((name, "raised", type(error).__name__))
        return self

    def observe(self):
        """All that a user could tell about the pool."""
        storages = [id(tensor.untyped_storage()) for tensor in self.tensors]
        values = torch_weft.to_host(self.tensors)
        return self.log + [
            (str(t.dtype), t.shape, significant_strides(t), storages.index(storage), v.tolist())
            for t, storage, v in zip(self.tensors, storages, values, strict=True)
        ]


def significant_strides(tensor):
    if not tensor.numel():
        return None
    strides = [s for n, s in zip(tensor.shape, tensor.stride(), strict=True) if n > 1]
    return strides, tensor.storage_offset()


def overlaps_itself(tensor):
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def bounded(tensor):
    """Floats are exact only while they are small."""
    return tensor.clamp(-99, 99) if tensor.is_floating_point() else tensor


def operand_for(tensor, other):
    """Something made of `other` that can be combined with `tensor`, and often is `other`."""
    if other.is_floating_point() != tensor.is_floating_point():
        other = other.clamp(0, 99).to(tensor.dtype)
    pairs = zip(reversed(other.shape), reversed(tensor.shape), strict=False)
    if other.ndim <= tensor.ndim and all(n in (1, m) for n, m in pairs):
        return other
    return bounded(other.sum(dtype=other.dtype))


@instruction
def create(pool, a, b, c, d, e):
    shape = [1 + n % 4 for n in (a, b, c)][: d % 4]
    if e % 2:
        pool.add(pool.fresh(shape, DTYPES[e % 3]))
    else:
        pool.add(torch.full(shape, pool.scalar(a), dtype=DTYPES[e % 3], device=pool.device))


@instruction
def narrow(pool, a, b, c, d, e):
    x = pool.pick(a)
    if x.ndim and x.shape[dim := b % x.ndim]:
        size = x.shape[dim]
        length = (1 + c % size) * (c % 23 > 0)
        start = (d + pool.variation) % (size - length + 1)
        pool.add(x[(slice(None),) * dim + (slice(start, start + length, 1 + e % 3),)])


@instruction
def select(pool, a, b, c, *_):
    x = pool.pick(a)
    if x.ndim and x.shape[dim := b % x.ndim]:
        pool.add(x.select(dim, (c + pool.variation) % x.shape[dim]))


@instruction
def rearrange(pool, a, b, c, d, e):
    x = pool.pick(a)
    first, second = b % max(x.ndim, 1), c % max(x.ndim, 1)
    views = (
        lambda: x.transpose(first, second),
        lambda: x.unsqueeze(first).expand(*x.shape[:first], 1 + e % 3, *x.shape[first:]),
        lambda: x.reshape(-1),
        lambda: x.reshape(next(n for n in (2 + e % 3, 2, 1) if x.numel() % n == 0), -1),
        lambda: x.diagonal(e % 3 - 1, first, second),
        lambda: x.unfold(first, 1 + e % 3, 1 + c % 3),
        lambda: x.squeeze(),
        lambda: x.data,
    )
    pool.add(views[d % len(views)]())


@instruction
def as_strided(pool, a, b, c, d, e):
    pool.add(
        pool.pick(a).as_strided((1 + b % 3, 1 + c % 4), (d % 7, e % 4), (b + pool.variation) % 5)
    )


@instruction
def view_dtype(pool, a, b, *_):
    x = pool.pick(a)
    if not x.is_floating_point():
        pool.add(x.view((torch.uint8, torch.int16, torch.int32, torch.int64)[b % 4]))


@instruction
def compute(pool, a, b, c, d, e):
    x = pool.pick(a)
    dim = e % max(x.ndim, 1)
    results = (
        lambda: torch.add(x, operand_for(x, pool.pick(b)), alpha=pool.scalar(c) % 3),
        lambda: x * operand_for(x, pool.pick(b)),
        lambda: x * (pool.scalar(c) % 3),
        lambda: x.sum(dim),
        lambda: x.clone(),
        lambda: x.contiguous(),
        lambda: torch.cat([x, x], dim),
        lambda: x.roll(1, dim) if x.ndim else x + 1,
    )
    pool.add(bounded(results[d % len(results)]()))


@instruction
def write(pool, a, b, c, d, e):
    x = pool.pick(a)
    if overlaps_itself(x) or d % 6 == 0:
        x.fill_(pool.scalar(c) % 3)
        return
    other = operand_for(x, pool.pick(b))
    shares_memory = other.untyped_storage() is x.untyped_storage()
    # PyTorch refuses overlapping operands that are contiguous; with others its result is undefined.
    is_defined = other.is_contiguous() and x.is_contiguous() and other.dtype == x.dtype
    if shares_memory and other is not x and not is_defined:
        other = other.clone()
    writes = (
        lambda: x.add_(other),
        lambda: x.copy_(other),
        lambda: x.data.mul_(pool.scalar(c) % 3),
        lambda: torch.sub(x.clone(), other.clone(), out=x),
        lambda: x.copy_(torch.full(x.shape, pool.scalar(c) % 3)),
    )
    writes[d % 6 - 1]()
    if x.is_floating_point() and e % 2:
        x.clamp_(-99, 99)


@instruction
def write_as_bool(pool, a, b, *_):
    x = pool.pick(a)
    if x.dtype == torch.uint8:
        x.view(torch.bool).fill_(b % 2)


@instruction
def index(pool, a, b, c, d, e):
    x = pool.pick(a)
    if x.ndim and len(x) and not overlaps_itself(x):
        rows = (torch.arange(1 + b % len(x)) + c + pool.variation) % len(x)
        on_device = rows.to(pool.device)
        uses = (
            lambda: pool.add(x[rows]),
            lambda: x.index_fill_(0, on_device, pool.scalar(e) % 3),
            lambda: x.index_add_(0, on_device, x[on_device].clamp(0, 9)),
            lambda: x.index_put_((rows,), x[on_device].flip(0)),
            lambda: x.masked_fill_(x > pool.scalar(e) % 3, 1),
            lambda: pool.add(x[x > 0]),
        )
        uses[d % len(uses)]()
        rows.zero_()  # the device must have taken a copy


@instruction
def duplicate(pool, a, b, *_):
    for tensor in copy.deepcopy([pool.pick(a).detach(), pool.pick(b).detach()]):
        pool.add(tensor)


@instruction
def rebind(pool, a, b, c, *_):
    x, source = pool.pick(a), pool.pick(b)
    if x.dtype == source.dtype and x is not source:
        if c % 2:
            x.data = source
        else:
            x.set_(source)


@instruction
def resize(pool, a, b, c, *_):
    x = pool.pick(a)
    before = x.untyped_storage().nbytes()
    x.resize_(1 + b % 6, 1 + c % 6)
    # New memory holds anything.
    torch.empty(0, dtype=torch.uint8, device=pool.device).set_(x.untyped_storage())[before:].zero_()


@instruction
def delete(pool, a, *_):
    if len(pool.tensors) > 1:
        del pool.tensors[a % len(pool.tensors)]


@instruction
def backward(pool, a, b, c, *_):
    leaf = pool.pick(a).clamp(0, 9).double().requires_grad_()
    hidden = leaf * pool.scalar(b)
    if hidden.ndim and len(hidden):
        hidden[(c + pool.variation) % len(hidden)].mul_(2)
    (hidden * leaf).sum().backward()
    pool.add(leaf.grad)


@instruction
def read(pool, a, *_):
    pool.log.append(pool.pick(a).tolist())


@instruction
def cut(pool, a, *_):
    if pool.device == "weft":
        torch_weft.sync(wait=a % 2 == 0)


def assert_agrees(on_weft, on_cpu):
    for got, wanted in itertools.zip_longest(on_weft.observe(), on_cpu.observe()):
        assert got == wanted, f"weft has {got}, the CPU {wanted}"


def check_repeats(program, variations, switches=False):
    for variation in variations:
        pools = (Pool(device, variation, switches=switches) for device in ("weft", "cpu"))
        assert_agrees(*(pool.run(program) for pool in pools))


def check_through_compile(program, calls=5):
    """The program as a step, called again and again on the same arguments."""
    program = [step for step in program if step[0] not in ("read", "cut")]

    def run(device, compile):
        def step(*tensors):
            pool = Pool(device, tensors=tensors).run(program)
            return pool.tensors, pool.log

        step, everything = compile(step), Pool(device)
        arguments = list(everything.tensors)
        for _ in range(calls):
            tensors, log = step(*arguments)
            everything.tensors += tensors
            everything.log += log
        return everything

    with warnings.catch_warnings(action="ignore", category=torch_weft.UncapturedWarning):
        assert_agrees(run("weft", torch_weft.compile), run("cpu", lambda step: step))
