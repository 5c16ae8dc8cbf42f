"""Programs that never name the device. They must print the same with and without its import."""

import multiprocessing
import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn


def gradient():
    x = torch.ones(2, requires_grad=True)
    (3 * x).sum().backward()
    return x.grad.tolist()


def backward_in_a_forked_child():
    gradient()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(gradient)


def data_parallel():
    model = nn.DataParallel(nn.Linear(2, 2))
    return model(torch.ones(3, 2)).device, model.device_ids


def ctrl_c():
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        return signal.getsignal(signal.SIGINT)


def autograd_threads():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: seen.append(torch.autograd.is_multithreading_enabled()))
    x.backward()
    return seen


def error_in_a_hook():
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: 1 / 0)
    try:
        (2 * x).backward()
    except ZeroDivisionError as error:
        return error


def ddp_over_gloo():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
    model(torch.ones(3, 2)).sum().backward()
    dist.barrier()
    dist.all_gather_object(gathered := [None], "x")
    dist.destroy_process_group()
    return model.module.weight.grad.tolist(), gathered


def training():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in torch.utils.data.DataLoader(torch.randn(8, 2), 4, shuffle=True, num_workers=1):
        with torch.random.fork_rng():
            model(batch).sum().backward()
        optimizer.step()
    return model[0].weight.tolist()


PROGRAMS = backward_in_a_forked_child, data_parallel, ctrl_c, autograd_threads, error_in_a_hook
for program in (*PROGRAMS, ddp_over_gloo, training):
    answer = program()
    has_started = hasattr(torch, "weft") and torch.weft.is_initialized()
    print("result:", program.__name__, answer, "and XLA has started" * has_started, flush=True)
