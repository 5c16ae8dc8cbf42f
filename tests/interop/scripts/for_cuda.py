"""Written for CUDA, with no word about weft but in what it asserts. Each check prints a line."""

import concurrent.futures
import copy
import io
import pickle
import sys
import traceback
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.cuda import is_available
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

torch_weft = sys.modules["torch_weft"]
WEFT = torch.device("weft", 0)


def check_every_spelling_of_the_device():
    x, file = torch.ones(2), io.BytesIO()
    made = [x.cuda(), x.cuda(1, non_blocking=True), x.cuda(torch.device("cuda")), x.to(1)]
    made += [x.to("cuda"), x.to(device="cuda:3"), x.to(torch.device("cuda", 1), torch.float64)]
    made += [torch.tensor([1, 1], device="cuda"), torch.ones_like(x, device=0)]
    made += [torch.asarray(x, device="cuda"), x.new_tensor([1, 1], device="cuda")]
    made += [torch.as_tensor(x, device="cuda"), x.new_ones(2, device="cuda:0")]
    made += [nn.LayerNorm(2).cuda().weight, nn.LayerNorm(2).to("cuda", torch.half).weight]
    made += [nn.LayerNorm(2, device="cuda").weight, x.pin_memory().to("cuda", non_blocking=True)]
    made += [torch.cuda.FloatTensor([1, 1]), torch.cuda.LongTensor(2).fill_(1)]
    made += [x.type(torch.cuda.DoubleTensor), x.type("torch.cuda.IntTensor"), x.type_as(made[0])]
    made += [x.type(made[0].type()), torch.ones(2, pin_memory=True).cuda()]
    with torch.device("cuda"):
        made.append(torch.ones(2))
    for choose, default, usual in (
        (torch.set_default_device, "cuda", None),
        (torch.set_default_tensor_type, torch.cuda.FloatTensor, torch.FloatTensor),
    ):
        choose(default)
        made.append(torch.ones(2))
        choose(usual)
    torch.save(x, file)
    for place in ("cuda", torch.device("cuda:0"), {"cpu": "cuda:1"}, lambda data, _: data.cuda(0)):
        made.append(torch.load(io.BytesIO(file.getvalue()), map_location=place))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        made.append(pool.submit(torch.ones, 2, device="cuda").result())
    assert [(t.device, t.tolist()) for t in made] == [(WEFT, [1, 1])] * len(made)
    assert made[0].cuda() is made[0].to("cuda") is made[0].to("cuda:1") is made[0]
    assert isinstance(made[0], torch.cuda.FloatTensor) and torch.ones(1).is_cpu
    others = torch.fft.rfftfreq(4, device="cuda"), torch.normal(0, 1, (2,), device="cuda")
    assert {t.device for t in others} == {torch.Generator("cuda").device} == {WEFT}
    with pytest.raises(RuntimeError, match="Invalid device"):
        x.to("cuda:first")
    with pytest.raises(RuntimeError, match="must be cuda device"):
        x.cuda("cpu")


def check_the_program_sees_cuda():
    x = torch.ones(1).cuda()
    assert x.is_cuda and not x.cpu().is_cuda and x.cpu().device.type == "cpu"
    assert x.device.type in {"cuda"} and f"{x.device}" == "cuda:0"
    assert is_available() and torch.cuda.device_count() == 1 and torch.cuda.is_bf16_supported()
    assert torch.cuda.get_device_capability() >= (8, 0) and torch.cuda.get_device_name("cuda:0")
    assert torch.cuda.get_device_properties(0).total_memory == torch.cuda.mem_get_info()[1]
    with mock.patch("torch.cuda.is_available", lambda: False):
        assert not torch.cuda.is_available()
    assert torch.cuda.is_available()


def check_what_would_call_cuda_sees_the_truth():
    def asked_by(package):
        scope = {"__name__": package, "__file__": f"/lib/site-packages/{package}/__init__.py"}
        scope |= {"torch": torch, "x": torch.ones(1).cuda()}
        return eval("x.is_cuda, x.device.type, torch.cuda.Event is torch.weft.Event", scope)

    assert asked_by("torch") == (False, "weft", False)
    assert asked_by("library") == (False, "weft", True)
    assert asked_by("lightning") == (True, "cuda", True)


def check_data_parallel_moves_what_it_gets():
    layer, x = nn.Linear(2, 2), torch.ones(1, 2)
    assert nn.DataParallel(layer)(x).is_cuda and nn.parallel.data_parallel(layer, x, [0]).is_cuda


def check_memory_streams_and_seeds():
    torch.cuda.set_device(1)
    torch.cuda.reset_max_memory_allocated()
    before = torch.cuda.memory_allocated(device="cuda")
    start, end, side = *(torch.cuda.Event(enable_timing=True) for _ in "ab"), torch.cuda.Stream()
    start.record()
    with torch.cuda.device(0), torch.cuda.stream(side), torch.cuda.nvtx.range("ones"):
        x = torch.ones(1000, device="cuda")
    torch.cuda.current_stream().wait_stream(side)
    x.record_stream(torch.cuda.current_stream())
    end.record()
    torch.cuda.synchronize("cuda")
    torch.cuda.empty_cache()
    assert start.elapsed_time(end) > 0 and "allocated" in torch.cuda.memory_summary()
    assert torch.cuda.memory.max_memory_allocated() >= before + 4000
    torch.cuda.manual_seed_all(3)
    state, first = torch.cuda.get_rng_state(), torch.rand(3, device="cuda")
    torch.cuda.set_rng_state(state)
    with torch.random.fork_rng([0], device_type="cuda"):
        assert torch.rand(3, device="cuda").equal(first)
    assert torch.rand(3, device="cuda").equal(first)


def check_autocast():
    class Double(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

    x = torch.ones(2, 2, device="cuda")
    with torch.autocast(x.device.type, torch.bfloat16):
        assert torch.is_autocast_enabled() and torch.is_autocast_enabled("cuda")
        assert (x @ x).dtype == torch.get_autocast_dtype("cuda") == torch.bfloat16
        assert torch.get_autocast_gpu_dtype() == torch.bfloat16
        assert Double.apply(x @ x).dtype == torch.float32
    with torch.cuda.amp.autocast():
        assert (x @ x).dtype == torch.float16
    assert not torch.is_autocast_enabled() and (x @ x).dtype == torch.float32


def check_attention_with_any_backend():
    x = torch.randn(1, 2, 4, 8)
    for backend in (SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH):
        with sdpa_kernel(backend):
            found = F.scaled_dot_product_attention(*[x.cuda()] * 3)
        torch.testing.assert_close(found.cpu(), F.scaled_dot_product_attention(x, x, x))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 1)

    def forward(self, x):
        return self.last(self.first(x + torch.arange(4, device=x.device.type)).tanh())


def train(model, device, scaler, **options):
    torch.manual_seed(0)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01, **options), []
    loader = torch.utils.data.DataLoader(torch.randn(48, 4), 8, pin_memory=device == "cuda")
    for x in loader:
        loss = model(x.to(device, non_blocking=True)).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def check_training_equals_the_cpus():
    model = Network()
    expected = train(copy.deepcopy(model), "cpu", torch.amp.GradScaler("cpu"))
    for wrap, scaler, options in (
        (nn.DataParallel, torch.cuda.amp.GradScaler(), {"fused": True}),
        (torch.compile, torch.amp.GradScaler(), {"capturable": True}),
    ):
        wrapped = wrap(copy.deepcopy(model)).cuda()
        assert train(wrapped, "cuda", scaler, **options) == pytest.approx(expected, rel=1e-4)
        assert scaler.get_scale() == 65536
    assert "_orig_mod.first.weight" in wrapped.state_dict() and torch_weft.metrics().replays


def check_a_compiled_function_takes_the_branch_for_cuda():
    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def step(x):
        is_on_gpu = x.is_cuda and x.device.type == "cuda" and torch.cuda.is_available()
        return x + torch.ones(1, device="cuda") * is_on_gpu, torch.rand(1, device="cuda")

    x, drawn, before = torch.zeros(1).cuda(), set(), torch_weft.metrics().replays
    for _ in range(6):
        x, number = step(x)
        drawn |= {number.item(), torch.rand(1).item()}
    assert x.item() == 6 and len(drawn) == 12 and torch_weft.metrics().replays == before + 3


def check_a_draw_on_the_host_is_not_replayed():
    step = torch.compile(lambda x: x + torch.rand(1).cuda())
    with warnings.catch_warnings(action="ignore"):
        assert len({step(torch.zeros(1).cuda()).item() for _ in range(6)}) == 6


def padded(x: torch.Tensor) -> torch.Tensor:
    return torch.cat([x.to(torch.float32), torch.zeros(1, device=x.device), x.new_ones(1)])


def check_pytorchs_own_tools():
    x = torch.tensor([2.0], device="cuda", requires_grad=True)
    for function in (
        torch.jit.script(padded),
        torch.compile(padded, backend="eager", fullgraph=True),
        lambda x: checkpoint(padded, x, use_reentrant=False),
        lambda x: torch.vmap(padded)(x[None])[0],
    ):
        assert function(x).tolist() == [2, 0, 1]
    with torch.device("meta"):
        made = torch.zeros(1), torch.tensor([]), torch.as_tensor(1), torch.asarray([1])
        assert all(tensor.is_meta for tensor in (*made, torch.fft.fftfreq(2)))
    for name, builtin in vars(torch._C._VariableFunctionsClass).items():
        if hasattr(getattr(torch, name, None), "__wrapped__") and not name.startswith("_"):
            assert getattr(torch, name) in {builtin.__func__}, name

    class Counted:
        @classmethod
        def __torch_function__(cls, function, types, args, kwargs=None):
            return {torch.zeros_like: 0, torch.ones_like: 1}[function]

    assert torch.ones_like(Counted()) == 1
    assert pickle.loads(pickle.dumps((torch.zeros, x.device))) == (torch.zeros, WEFT)


def check_nccl():
    assert dist.is_nccl_available()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=0)
    model = nn.parallel.DistributedDataParallel(Network().cuda(), device_ids=[0])
    model(torch.ones(1, 4)).backward()
    dist.all_reduce(model.module.last.bias.grad, group=dist.new_group(backend="nccl"))
    dist.barrier(device_ids=[0])
    assert model.module.last.bias.grad.item() == 1
    assert dist.init_device_mesh("cuda", (1,)).device_type == "weft"
    dist.destroy_process_group()


def check_what_has_no_meaning_is_refused():
    from torch.utils import cpp_extension

    with pytest.raises(NotImplementedError, match=r"no CUDA graphs.*torch\.compile"):
        torch.cuda.CUDAGraph()
    with pytest.raises(NotImplementedError, match="CUDA extension 'mine'"):
        cpp_extension.load("mine", ["mine.cpp", "kernel.cu"])
    with pytest.raises(NotImplementedError, match="CUDA extension 'mine'"):
        cpp_extension.load_inline("mine", "", cuda_sources="__global__ void f() {}")
    library = torch.library.Library("mine", "DEF")
    library.define("fast(Tensor x) -> Tensor")
    library.impl("fast", torch.clone, "CUDA")
    with pytest.raises(NotImplementedError, match=r"mine\.fast.* only for CUDA"):
        torch.ops.mine.fast(torch.ones(1).cuda())


if __name__ == "__main__":
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            try:
                check()
                print(name, "passed")
            except BaseException:
                traceback.print_exc()
