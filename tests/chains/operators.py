"""The vocabulary. Each family writes the next step of a draft, with no regard to the step before.

A family need not know what is legal: the generator drops a step that the CPU refuses. Axes count
from the end, so that the shrinker can remove leading ones.
"""

import torch

from tests.chains.tensors import DTYPES, MAX_ELEMENTS, STORAGE_DTYPES, weighted

FAMILIES = {}


def family(write):
    FAMILIES[write.__name__] = write
    return write


def forms(name, *templates):
    """A family of one-line steps. `Draft.__getitem__` fills their fields."""
    FAMILIES[name] = lambda d: d.fill(*templates)


forms(
    "arithmetic",
    *["{x} * {operand}"] * 6,
    *["{x} + {operand}", "{x} - {operand}"] * 3,
    *["{operand} - {x}", "{x} / {operand}", "{x} * {x}", "-{x}"],
)
forms("scalar", *["{x} * {number}"] * 3, "{x} + {number}", "{number} - {x}", "{x} / {number}")
forms(
    "choice",
    "torch.maximum({x}, {operand})",
    "torch.minimum({x}, {operand})",
    "torch.where({mask}, {x}, {operand})",
    "torch.where({x} > {number}, {x}, {operand})",
    "{x}.masked_fill({mask}, {number})",
    "{x}.masked_fill({mask}, -inf)",
    "{x}.clamp(min={number})",
    "{x}.clamp(-1, 2)",
    "{x}.abs()",
    "{x}.relu()",
    "{x}.nan_to_num(0, 9, -9)",
)
forms(
    "fused",
    "torch.add({x}, {operand}, alpha={number})",
    "torch.addcmul({x}, {operand}, {operand}, value={number})",
    "torch.addcdiv({x}, {operand}, {operand})",
    "torch.lerp({x}, {operand}, 0.25)",
    "torch.atan2({x}, {operand})",
    "torch.hypot({x}, {operand})",
    "torch.logaddexp({x}, {operand})",
    "torch.xlogy({x}, {operand})",
    "{x}.abs() ** {operand}",
)
forms(
    "function",
    *(
        f"{{x}}.{name}()"
        for name in ["exp", "log", "sqrt", "rsqrt", "tanh", "sigmoid", "square"] * 2
    ),
    *(f"{{x}}.{name}()" for name in ["sin", "cos", "erf", "log1p", "expm1", "reciprocal", "atan"]),
    *(f"{{x}}.{name}()" for name in ["exp2", "log2", "acos", "asinh"]),
    *(f"{{x}} ** {power}" for power in (2, 3, 0.5, -1, 1.5)),
)
forms(
    "activation",
    *(f"F.{name}({{x}})" for name in ["relu", "gelu", "silu", "softplus", "elu", "leaky_relu"]),
    *(f"F.{name}({{x}})" for name in ["logsigmoid", "hardswish", "hardtanh", "mish"]),
    "F.gelu({x}, approximate='tanh')",
    "F.glu({x}, {dim})",
)
forms(
    "step",
    *(f"{{x}} {relation} {{operand}}" for relation in ("<", ">=", "==", "!=")),
    *["{x} > {number}", "{x}.isnan()", "{x}.isfinite()", "{x}.logical_not()"],
    *(f"{{x}}.{name}()" for name in ("floor", "ceil", "round", "trunc", "sign")),
)


@family
def integers(d):
    if not d.is_float:
        return d.fill(
            *(f"{{x}} {symbol} {{like}}" for symbol in "&|^"),
            *(f"{{x}} {symbol} {{count}}" for symbol in ("<<", ">>", "//", "%", "% -", "// -")),
            *["~{x}", "{x} ^ {x}", "{x}.fmod({count})", "{x} // ({like} % 7 + 1)"],
            *["{x}.view(torch.uint8)", "{x}.view(torch.int16)", "F.one_hot({x}.long() % 5, 5)"],
        )


@family
def cast(d):
    if d.chance(0.1):
        return f"{d.x}.to({d.pick(*STORAGE_DTYPES)}).to({d.dtype})"
    if d.dtype.is_complex:
        return d.fill("{x}.real", "{x}.imag", "{x}.abs()", "{x}.conj()", "torch.view_as_real({x})")
    dtype = weighted(d.random, DTYPES)
    return None if dtype == d.dtype else f"{d.x}.to({dtype})"


forms("sum", *["{x}.sum({dims})"] * 5, *["{x}.mean({dims})"] * 2, "{x}.sum()", "{x}.mean()")
forms(
    "reduction",
    *(f"{{x}}.{name}({{dims}})" for name in ["amax", "amin", "logsumexp", "var", "std"] * 2),
    *(f"{{x}}.{name}({{dim}})" for name in ("argmax", "argmin", "any", "all", "prod", "nansum")),
    *["{x}.max({dim}).values", "{x}.max()", "{x}.count_nonzero({dim})"],
    *(f"torch.linalg.vector_norm({{x}}, {order}, {{dims}})" for order in (1, 2, 2, "inf")),
)
forms(
    "softmax",
    *["{x}.softmax({dim})", "{x}.softmax(-1)", "{x}.log_softmax({dim})"],
)
forms(
    "scan",
    *["{x}.cumsum({dim})"] * 3,
    *["{x}.cumprod({dim})", "{x}.logcumsumexp({dim})", "{x}.diff(dim={dim})"],
    *["{x}.cummax({dim}).values", "{x}.cummin({dim}).indices"],
)


@family
def product(d):
    if not d.shape:
        return None
    kinds = {"left": 6, "right": 4, "linear": 2, "vecdot": 3}
    kind = weighted(d.random, kinds | dict.fromkeys(["batched", "vector", "gram", "outer"], 1))
    x, shape = d.x, d.shape
    if len(shape) > 1 and d.chance(0.5):
        x, shape = f"{x}.mT", (*shape[:-2], shape[-1], shape[-2])
    inner = shape[-2 if kind == "left" and len(shape) > 1 else -1]
    size = d.free_size(d.numel // inner, inner)
    match kind:
        case "left":
            return f"{d.matrix(size, inner)} @ {x}"
        case "right":
            return f"{x} @ {d.matrix(inner, size)}"
        case "linear":
            bias = d.input((size,)) if d.chance(0.6) else None
            return f"F.linear({x}, {d.input((size, inner))}, {bias})"
        case "vecdot":
            return d.fill("torch.linalg.vecdot({x}, {like}, dim={dim})")
        case "batched":
            return f"{x} @ {d.input((*shape[:-2], inner, size))}"
        case "vector":
            return f"{x} @ {d.input((inner,))}"
        case "gram" if len(shape) > 1:
            return f"{x} @ {x}.mT" if shape[-2] <= inner else f"{x}.mT @ {x}"
    return f"{x}[..., None] * {d.input((d.free_size(d.numel, 1),))}"


@family
def attention(d):
    if len(d.shape) < 2 or not d.dtype.is_floating_point:
        return None
    *batch, queries, width = d.shape
    keys = d.pick(queries, d.axis())
    if d.numel // width * keys > MAX_ELEMENTS:
        return None
    is_self = keys == queries and d.chance(0.4)
    key, value = (d.x if is_self else d.input((*batch, keys, width)) for _ in range(2))
    option = d.pick("", "", ", is_causal=True", ", scale=0.3", None)
    if option is None:
        option = f", attn_mask={d.input((queries, keys), d.pick(torch.bool, d.dtype), leaf=False)}"
    lift = f"[{', '.join(['None'] * (2 - len(batch)))}]" if len(batch) < 2 else ""
    return f"F.scaled_dot_product_attention({d.x}{lift}, {key}{lift}, {value}{lift}{option})"


@family
def norm(d):
    if not d.shape or not d.dtype.is_floating_point:
        return None
    kind = d.pick("layer", "layer", "rms", "unit", "batch", "running", "group")
    if kind == "unit":
        return d.fill("F.normalize({x}, dim={dim}, eps=1e-4)")
    if kind in ("layer", "rms"):
        axes = d.pick(1, 1, 1, 2)
        count = d.pick(0, 1, 2 if kind == "layer" else 1)
        weights = "".join(f", {d.input(d.shape[-axes:])}" for _ in range(count))
        return f"F.{kind}_norm({d.x}, {d.x}.shape[-{axes}:]{weights}, eps=1e-5)"
    if len(d.shape) < 2:
        return None
    channels = d.shape[1:2]
    weights = f", {d.input(channels)}, {d.input(channels)}" if d.chance(0.5) else ""
    if kind == "group":
        return f"F.group_norm({d.x}, {d.divisor(channels[0])}{weights})"
    if kind == "batch":
        return f"F.batch_norm({d.x}, None, None{weights}, training=True)"
    mean, variance = (d.input(channels, leaf=False) for _ in range(2))
    return f"F.batch_norm({d.x}, {mean}, {variance}.abs(){weights})"


@family
def loss(d):
    reduction = f"reduction={d.pick('mean', 'sum', 'none')!r}"
    if len(d.shape) >= 2 and d.chance(0.6):
        labels = d.indices((d.shape[0], *d.shape[2:]), d.shape[1])
        option = d.pick("", "", ", label_smoothing=0.1", ", ignore_index=0")
        return f"F.cross_entropy({d.x}, {labels}, {reduction}{option})"
    name = d.pick("mse_loss", "l1_loss", "smooth_l1_loss", "binary_cross_entropy_with_logits")
    return f"F.{name}({d.x}, {d.input(d.shape)}, {reduction})"


@family
def reshape(d):
    if d.shape and d.chance(0.35):
        dim = d.dim()
        if d.chance(0.3):
            return f"{d.x}.reshape({d.divisor(d.numel)}, -1)"
        return f"{d.x}.unflatten({dim}, ({d.divisor(d.shape[dim])}, -1))"
    return d.fill(
        *["{x}[None]", "{x}.unsqueeze({dim})", "{x}.squeeze()", "{x}.flatten()"],
        *["{x}.flatten({dim})", "{x}.flatten(0, {dim})"],
    )


@family
def view(d):
    rank = len(d.shape)
    if rank and d.chance(0.3):
        dim = d.dim()
        return f"{d.x}{_along(dim, _window(d, d.shape[dim]))}"
    if rank > 2 and d.chance(0.25):
        return f"{d.x}.permute({d.random.sample(range(-rank, 0), rank)})"
    return d.fill(
        *["{x}.mT", "{x}.transpose({dim}, {dim})", "{x}.select({dim}, -1)", "{x}.select({dim}, 0)"],
        *["{x}.expand({count}, *{x}.shape)", "{x}.chunk(2, {dim})[-1]"],
        *["{x}.unfold({dim}, {count}, {count})", "{x}.diagonal(0, {dim}, {dim})"],
    )


forms(
    "copy",
    *["{x}.clone()", "{x}.contiguous()", "{x}.mT.contiguous()", "{x}.flip({dim})"],
    *["{x}.roll({count}, {dim})", "{x}.tril()", "{x}.triu(1)"],
    *["{x}.repeat_interleave(2, {dim})", "{x}.tile(2)"],
    *["torch.cat([{x}, {like}], {dim})", "torch.cat([{like}, {x}, {x}], {dim})"],
    "torch.stack([{x}, {like}], {dim})",
)


@family
def pad(d):
    mode = d.pick("constant", "constant", "constant", "reflect", "replicate", "circular")
    widths = [d.pick(0, 1, 1, 2, 3, -1 * (mode == "constant")) for _ in range(d.pick(2, 4))]
    value = f", {d['number']}" if mode == "constant" and d.chance(0.5) else ""
    return f"F.pad({d.x}, {widths}, {mode!r}{value})"


def _along(dim, index):
    return f"[..., {index}{', :' * (-dim - 1)}]"


def _window(d, size):
    start = d.pick("", "", 1, 2, size // 2)
    stop = d.pick("", "", -1, -2, size // 2 + 1)
    return f"{start}:{stop}{d.pick('', '', '', ':2', ':3')}"


def _two_windows(d, size):
    """Two slices of one length, which often overlap."""
    cut = min(d.pick(1, 1, 1, 2, 3, size // 2, size - 1), size - 1)
    starts = d.pick(*[[0, cut]] * 3, [d.random.randint(0, cut) for _ in range(2)])
    return [f"{start or ''}:{start - cut or ''}" for start in d.random.sample(starts, 2)]


@family
def write(d):
    """Changes a value in place through a view, perhaps from another view of the same memory."""
    if not d.shape:
        return None
    y, dim = d.next_name, d.dim()
    target, source = (y + _along(dim, window) for window in _two_windows(d, d.shape[dim]))
    if d.chance(0.55):
        value = d.pick(*[f"{source}.clone()"] * 3, f"{source}.flip({dim})", f"{source} * {source}")
    elif d.chance(0.5):
        target = d.pick(y, f"{y}.mT", f"{y}.view(-1)") + f"[{_window(d, 4)}]"
        target = d.pick(target, target, f"{y}.diagonal(0, -2, -1)[:]", f"{y}[{d['mask']}]")
        value = d["number"]
    else:
        target, value = d.pick(
            (f"{y}[:]", d["operand"]),
            (target, d.input(d.shape) + source.removeprefix(y)),
            (f"{y}.mT[:]", f"{y}.clone()"),
            (target, f"{y}.narrow({dim}, 0, 1).clone()"),
        )
    assignment = d.pick("=", "=", "=", "=", "+=", "*=")
    return d.pick(d.x, d.x, f"{d.x}.clone()"), f"{target} {assignment} {value}"


@family
def index(d):
    if not d.shape:
        return None
    dim = d.dim()
    size, count = d.shape[dim], d.pick(d.shape[dim], d.axis())
    resized = list(d.shape)
    resized[dim] = count
    kind = d.pick("select", "index", "embed", "gather", "add", "scatter", "fill", "put")
    if kind in ("gather", "scatter"):
        positions = d.indices(resized, size)
        if kind == "gather":
            return f"{d.x}.gather({dim}, {positions})"
        reduction = d.pick("sum", "sum", "amax", "amin")
        return f"{d.x}.scatter_reduce({dim}, {positions}, {d.input(resized)}, {reduction!r})"
    if kind == "embed":
        return f"F.embedding({d.indices((2, count), d.shape[0])}, {d.x})" if d.shape[1:] else None
    positions = d.indices((count,), size)
    if kind == "add":
        return f"{d.x}.index_add({dim}, {positions}, {d.input(resized)})"
    if kind == "fill":
        return f"{d.x}.index_fill({dim}, {positions}, {d['number']})"
    if kind == "put":
        return f"{d.x}.clone()", f"{d.next_name}{_along(dim, positions)} = {d.input(resized)}"
    return (
        f"{d.x}.index_select({dim}, {positions})"
        if kind == "select"
        else d.x + _along(dim, positions)
    )


@family
def convolution(d):
    if not 2 <= len(d.shape) <= 5 or not d.dtype.is_floating_point:
        return None
    axes = max(1, len(d.shape) - d.pick(2, 2, 1))
    if axes > 3 or (channels := d.shape[-axes - 1]) > 256:
        return None
    groups = d.pick(1, 1, 1, channels, d.divisor(channels))
    each = d.pick(1, 2, 3, 8) if groups == 1 else d.pick(1, 2)
    kernel = [min(size, d.pick(1, 2, 3, 3)) for size in d.shape[-axes:]]
    options = f"stride={d.pick(1, 1, 2)}, padding={d.pick(0, 1)}, groups={groups}"
    options += d.pick("", "", "", ", dilation=2")
    bias = d.input((each * groups,)) if d.chance(0.5) else None
    if d.chance(0.2):
        weight = d.input((channels, each, *kernel))
        return f"F.conv_transpose{axes}d({d.x}, {weight}, {bias}, {options})"
    weight = d.input((each * groups, channels // groups, *kernel))
    return f"F.conv{axes}d({d.x}, {weight}, {bias}, {options})"


@family
def pool(d):
    if not 2 <= len(d.shape) <= 5:
        return None
    axes = min(3, max(1, len(d.shape) - d.pick(1, 2)))
    window = f"{d.pick(2, 3)}, {d.pick(1, 2)}, {d.pick(0, 1)}, ceil_mode={d.chance(0.2)}"
    return d.pick(
        f"F.max_pool{axes}d({d.x}, {window})",
        f"F.max_pool{axes}d({d.x}, {window})",
        f"F.avg_pool{axes}d({d.x}, {window})",
        f"F.adaptive_avg_pool{axes}d({d.x}, {d.pick(1, 2, 3)})",
        f"F.interpolate({d.x}, scale_factor=2)",
    )


@family
def order(d):
    # Among ties, topk and median may choose any index, and so any place for the gradient.
    return d.fill(
        *["{x}.sort(dim={dim}, stable=True).values", "{x}.argsort(dim={dim}, stable=True)"],
        "{x}.sort(dim={dim}, stable=True, descending=True).values",
        *["{x}.detach().topk({count}, {dim}).values", "{x}.detach().median({dim}).values"],
    )


def constant(d, shape):
    """A tensor whose values the compiler can work out."""
    where = f"dtype={d.dtype}, device=device"
    choices = [
        f"torch.zeros({shape}, {where})",
        f"torch.ones({shape}, {where})",
        f"torch.full({shape}, {d['number']}, {where})",
        f"({d.x} != {d.x}).to({d.dtype})",
    ]
    if shape:
        choices.append(f"torch.arange({shape[-1]}, device=device).to({d.dtype})")
    if len(shape) > 1:
        choices.append(f"torch.eye({shape[-2]}, {shape[-1]}, {where})")
    return d.pick(*choices)
