"""Small programs of the kinds that other PyTorch backends have got wrong.

Each returns a flat list of tensors and plain values, which must be the same as on the CPU.
"""

import copy
import math

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn


def _rand(device, *shape, seed=0, dtype=torch.float32):
    g = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=g, dtype=dtype).to(device)


def _ramp(device, *shape, dtype=torch.float32):
    return torch.arange(math.prod(shape)).to(dtype).reshape(shape).clone().to(device)


def _of(device, values, dtype=None):
    return torch.tensor(values, dtype=dtype).to(device)


def _fixed(module, seed=100):
    """Give a CPU module parameters that do not depend on the global seed."""
    with torch.no_grad():
        for i, p in enumerate(module.parameters()):
            p.copy_(0.4 * _rand("cpu", *p.shape, seed=seed + i))
    return module


def _grads(module):
    return [p.grad for p in module.parameters()]


def _on(tensor, device):
    return tensor.device.type == torch.device(device).type


def _raised(fn):
    """Class name of the error from calling fn or from reading its result."""
    try:
        fn().tolist()
    except Exception as e:
        return type(e).__name__
    return "no error"


def case_view_write_after_read(device):
    """Views stay joined to their base after their values have been read."""
    base = _ramp(device, 3, 4) * 2
    column, flat = base.t()[2], base.view(-1)
    reads = [column.tolist(), flat.sum().item()]
    column[1:] = -7
    reads.append(base.tolist())
    flat[::5].mul_(3)
    return [*reads, base, column, flat]


def case_grad_through_slice_writes(device):
    """Gradients cross writes into offset views, and repeat always makes a copy."""
    x = _rand(device, 1, 2, 3, 4).requires_grad_()
    y = F.pad(x, (2, 1, 0, 2), mode="circular")
    y[:, 1, 1:, ::2].mul_(-3)
    twin = y.repeat(1, 1, 1, 1)
    twin[..., 0] = 0
    ((y + twin) * _ramp(device, *y.shape)).sum().backward()
    return [y.detach(), twin.detach(), x.grad]


def case_data_rebind_leaves_views(device):
    """Writing through .data reaches old views; assigning .data cuts them loose."""
    p = _ramp(device, 2, 3).requires_grad_()
    row = p.detach()[1]
    p.data.mul_(4)
    seen = row.clone()
    p.data = p.data - 100
    p.data[1].zero_()
    rebound = p.detach().clone()
    p.data = _ramp(device, 5)
    (p * p).sum().backward()
    return [seen, row, rebound, p.detach(), p.grad]


def case_set_shares_new_storage(device):
    """set_ joins a tensor to the source's memory and parts it from its earlier views."""
    t = _ramp(device, 4)
    earlier = t[1:]
    source = _ramp(device, 3, 3) + 20
    t.set_(source[1:])
    t[0].neg_()
    source[:, 2] += 0.5
    earlier.mul_(2)
    return [t, source, earlier, t.storage_offset()]


def case_deepcopy_module(device):
    """A deep copy of a used module is on the same device, equal and independent."""
    net = _fixed(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))).to(device)
    x = _rand(device, 5, 3)
    net(x)
    twin = copy.deepcopy(net)
    with torch.no_grad():
        net[0].weight.add_(1)
    net(x)
    out = twin.eval()(x).detach()
    facts = [_on(twin[0].weight, device), isinstance(twin[0].weight, nn.Parameter)]
    return [*facts, out, *twin.state_dict().values(), *net.state_dict().values()]


def case_bf16_with_scalars(device):
    """Python numbers and 0-dim tensors do not widen bfloat16, and every step rounds."""
    x = (_ramp(device, 6) + 1).bfloat16().requires_grad_()
    y = x + 0
    y *= 0.25
    y.sum().backward()
    v = x.detach()
    wide = _of(device, 2.0, torch.float64)
    return [y.detach(), x.grad, v * wide, v * wide[None], v**2.0, (v + 1024) - 1024]


def case_addcmul_mixed_dtypes(device):
    """Three-operand arithmetic promotes to float64 or complex128 and keeps that precision."""
    single = _of(device, [1.0, -2.0, 4.0])
    double = _of(device, [2.0**-40, 2.0**-35, 2.0**-30], torch.float64)
    whole = _of(device, [3, 5, -7])
    cplx = _of(device, [1j, 2 - 1j, -4], torch.complex64)
    total = torch.addcmul(single, double, whole, value=2)
    quotient = torch.addcdiv(double, cplx, single, value=0.5)
    return [total, (total - single) * 2.0**40, quotient]


def case_large_integers_exact(device):
    """Integer operations stay exact past the range that floats hold exactly."""
    big = _of(device, [-(2**53) - 1, 2**62 + 3, -(2**40) - 5, 2**62 + 5])
    mid = _of(device, [-(2**30) - 1, 2**25 + 1], torch.int32)
    results = [big.abs(), mid.abs(), big.max(), big.argmax(), big.clamp(max=2**62 + 4), big - 1]
    return [r.tolist() for r in results] + [str(r.dtype) for r in results]


def case_zero_dim_with_dim_argument(device):
    """Operations that take a dim accept 0 and -1 on a 0-dim tensor."""
    s, i = _of(device, -1.75), _of(device, 0)
    return [
        s.cumsum(-1),
        s.logsumexp(0),
        s.softmax(-1),
        s.prod(0, keepdim=True),
        *s.min(-1),
        *s.topk(1),
        *s.sort(),
        s.gather(0, i),
        s.index_select(0, i),
        s.scatter_add(0, i, s * 2),
        s.transpose(0, -1),
    ]


def case_empty_index_shapes(device):
    """An empty index leaves its axes in the right place, and the empty result is usable."""
    x = _ramp(device, 3, 2, 4).requires_grad_()
    none = torch.zeros(5, 0, dtype=torch.long).to(device)
    picked = x[:, none]
    picked.sum().backward()
    e, v = picked.detach(), x.detach()
    return [e, v[:, :, none], v[none, :, none], e.sum(2), e.prod(2), e.mean(), x.grad]


def case_cpu_indices_on_device_tensor(device):
    """Index tensors and masks left on the CPU can index a device tensor."""
    scores = _rand(device, 4, 3).requires_grad_()
    chosen = scores[torch.arange(4), _of(device, [2, 2, 0, 1])]
    (chosen * _ramp(device, 4)).sum().backward()
    edited = scores.detach().clone()
    edited[torch.tensor([True, False, False, True])] = torch.tensor(9.0)
    return [chosen.detach(), _on(chosen, device), scores.grad, edited]


def case_channels_last_batch_norm(device):
    """Batch norm on channels_last input keeps the layout and gives the same gradients."""
    norm = _fixed(nn.BatchNorm2d(3)).to(device)
    x = _rand(device, 2, 3, 4, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    y = norm(x)
    (y * _rand(device, 2, 3, 4, 5, seed=1)).sum().backward()
    pixels = y.detach().permute(0, 2, 3, 1).view(-1, 3)
    return [pixels, y.stride(), x.grad, x.grad.stride(), norm.running_var, *_grads(norm)]


def case_pool_ceil_mode(device):
    """ceil_mode adds no window that starts in padding and does not count the overhang."""
    x = _rand(device, 1, 2, 6, 7).requires_grad_()
    top, where = F.max_pool2d(x, 2, stride=3, ceil_mode=True, return_indices=True)
    mean = F.avg_pool2d(x, 3, stride=2, padding=1, ceil_mode=True, count_include_pad=True)
    edge = F.avg_pool2d(x, 2, stride=2, padding=1, ceil_mode=True, count_include_pad=False)
    (top.sum() + mean.square().sum() + edge.sum()).backward()
    return [top.detach(), where, mean.detach(), edge.detach(), x.grad]


def case_strided_conv_double_backward(device):
    """A penalty on input gradients differentiates through strided and grouped convolutions."""
    results = []
    for groups in (1, 2):
        conv = _fixed(nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=groups)).to(device)
        x = _rand(device, 2, 4, 6, 5).requires_grad_()
        (slope,) = torch.autograd.grad(conv(x).tanh().sum(), x, create_graph=True)
        slope.square().mean().backward()
        results += [slope.detach(), x.grad, *_grads(conv)]
    return results


def case_sort_signed_nan(device):
    """NaN of either sign sorts highest; a stable sort treats both zeros as equal."""
    minus_nan = math.copysign(math.nan, -1)
    x = _of(device, [0.0, minus_nan, 3.0, -math.inf, -0.0, math.nan, math.inf, 3.0, 0.0])
    return [
        *x.sort(stable=True),
        *x.sort(stable=True, descending=True),
        x.topk(3).values,
        x.topk(2, largest=False).values,
    ]


def case_cross_entropy_masked_logits(device):
    """Logits of -inf on other classes leave the loss and its gradient finite."""
    banned = _ramp(device, 3, 5) % 4 == 2
    logits = _rand(device, 3, 5).masked_fill(banned, -math.inf).requires_grad_()
    target = _of(device, [4, -100, 1])
    loss = F.cross_entropy(logits, target, weight=_ramp(device, 5) + 1)
    loss.backward()
    return [loss.detach(), logits.grad, F.cross_entropy(logits.detach(), target, reduction="none")]


def case_integer_division_rounding(device):
    """Rounded integer division stays integral and exact, with matching remainders."""
    results = []
    for dtype, large in ((torch.int16, 32003), (torch.int64, 2**60 + 7)):
        a = _of(device, [-41, 123, 17, -17, large, -large], dtype)
        b = _of(device, [41, -41, -5, -5, 3, 3], dtype)
        for r in (a.div(b, rounding_mode="trunc"), a // b, a % b, a.fmod(b), a % -7):
            results += [str(r.dtype), r.tolist()]
    return results


def case_cholesky_reports_failure(device):
    """Cholesky reports the failing minor for indefinite and NaN input."""
    good = torch.tensor([[9.0, 3.0, 0.0], [3.0, 5.0, 2.0], [0.0, 2.0, 2.0]])
    batch = good.repeat(3, 1, 1)
    batch[1, 2, 2] = -1
    batch[2, 1, 1] = math.nan
    batch = batch.to(device)
    factor, info = torch.linalg.cholesky_ex(batch)
    return [factor[0], info] + [_raised(lambda m=m: torch.linalg.cholesky(m)) for m in batch]


def case_packed_bidirectional_lstm(device):
    """Unsorted packed sequences run forward and backward through a two-way LSTM."""
    rnn = torch.nn.utils.rnn
    lstm = _fixed(nn.LSTM(3, 2, num_layers=2, bidirectional=True, batch_first=True)).to(device)
    x = _rand(device, 3, 4, 3).requires_grad_()
    packed = rnn.pack_padded_sequence(x, [2, 4, 1], batch_first=True, enforce_sorted=False)
    out, (h, c) = lstm(packed)
    padded, lengths = rnn.pad_packed_sequence(out, batch_first=True, padding_value=-1.0)
    (padded.square().sum() + c.sum()).backward()
    return [
        padded.detach(),
        lengths.tolist(),
        packed.batch_sizes.device.type,
        h.detach(),
        c.detach(),
        x.grad,
        *_grads(lstm),
    ]


def case_checkpoint_replays_dropout(device):
    """The recomputation in a checkpoint drops the same elements as the first pass."""
    results = []
    for reentrant in (False, True):
        torch.manual_seed(3)
        x = torch.ones(256).to(device).requires_grad_()
        y = torch.utils.checkpoint.checkpoint(
            lambda t: F.dropout(t, 0.5) * t, x, use_reentrant=reentrant
        )
        torch.rand(4, device=device).tolist()
        y.sum().backward()
        results += [torch.equal(x.grad, 2 * y.detach()), 0 < int((y == 0).sum()) < 256]
    return results


def case_adam_on_transposed_parameter(device):
    """Adam updates a non-contiguous parameter and its moments, with or without foreach."""
    results = []
    for foreach in (False, True):
        p = nn.Parameter(_rand(device, 3, 4).t())
        opt = torch.optim.Adam([p], lr=0.05, foreach=foreach)
        for step in range(3):
            opt.zero_grad()
            (p * _rand(device, 4, 3, seed=step + 1)).square().sum().backward()
            opt.step()
        results += [p.detach(), p.stride(), opt.state[p]["exp_avg"], opt.state[p]["exp_avg_sq"]]
    return results


def case_autocast_conv_batch_norm(device):
    """Under autocast, bfloat16 activations pass through a float32 batch norm and back."""
    net = _fixed(nn.Sequential(nn.Conv2d(2, 3, 2, bias=False), nn.BatchNorm2d(3))).to(device)
    with torch.no_grad():  # small integers, so that the convolution is exact in bfloat16
        net[0].weight.copy_(_ramp(device, 3, 2, 2, 2) % 5 - 2)
    x = _ramp(device, 2, 2, 3, 3) % 7 - 3
    with torch.autocast(torch.device(device).type, dtype=torch.bfloat16):
        y = net(x)
        loss = F.cross_entropy(y.flatten(1), _of(device, [3, 10]))
    loss.backward()
    grads = _grads(net)
    return [
        y.detach(),
        net[1].running_mean,
        net[1].running_var,
        str(loss.dtype),
        *[str(g.dtype) for g in grads],
        *[bool(g.isfinite().all() and g.any()) for g in grads],
    ]


def case_random_fill_of_strided_view(device):
    """In-place random fills write all of a strided view and nothing around it."""
    torch.manual_seed(5)
    results = []
    for fill in (
        lambda v: v.uniform_(),
        lambda v: v.normal_(),
        lambda v: v.exponential_(),
        lambda v: v.bernoulli_(0.5),
        lambda v: v.random_(9),
    ):
        base = torch.full((8, 16), -99.0).to(device)
        fill(base.t()[1::2])
        inside, outside = base[:, 1::2].cpu(), base[:, ::2].cpu()
        results += [
            bool((inside != -99).all()),
            bool((outside == -99).all()),
            inside.unique().numel() > 1,
        ]
    return results


def case_class_label_out_of_range(device):
    """A label outside the classes raises unless it is the ignored one."""
    logits = _rand(device, 2, 4)
    low, high = _of(device, [2, -3]), _of(device, [4, 0])
    return [
        _raised(lambda: F.cross_entropy(logits, low)),
        _raised(lambda: F.cross_entropy(logits, high)),
        F.cross_entropy(logits, low, ignore_index=-3),
    ]
