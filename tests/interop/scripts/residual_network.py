"""A ResNet trained as torch_xla's plain, AMP and DDP examples do. The oracle is a CPU loop."""

import itertools
import sys

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.xla_backend
import torch_xla.runtime as xr
import torch_xla.utils.utils as xu
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch_xla.amp import autocast, syncfree

STEPS = 3


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4))

    def forward(self, x):
        return (x + super().forward(x)).relu_()


def network():
    torch.manual_seed(0)
    stem = nn.Conv2d(3, 4, 3, 2), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, Block(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5))


def batch(rank):
    torch.manual_seed(1 + rank)
    return torch.randn(4, 3, 12, 12), torch.randint(5, (4,))


def expected_losses():
    model, losses = network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=1e-4)
    batches = list(map(batch, range(xr.world_size())))
    for _ in range(STEPS):
        optimizer.zero_grad()
        each = torch.stack([nn.functional.cross_entropy(model(x), y) for x, y in batches])
        each.mean().backward()
        optimizer.step()
        losses.append(each[xr.global_ordinal()].item())
    return losses


class Plain:
    optimizer_class, tolerance = torch.optim.SGD, 1e-5

    def __init__(self):
        self.device = torch_xla.device()
        samples = xu.SampleGenerator(data=batch(xr.global_ordinal()), sample_count=100)
        self.loader = pl.MpDeviceLoader(samples, self.device)
        self.model = network().to(self.device)
        self.optimizer = self.optimizer_class(self.model.parameters(), 0.1, weight_decay=1e-4)
        self.compiled_step = torch_xla.compile(self.step, full_graph=True, name="step")

    def loss(self, images, labels):
        return nn.functional.cross_entropy(self.model(images), labels)

    def update(self):
        self.optimizer.step()

    def step(self, images, labels):
        self.optimizer.zero_grad()
        loss = self.loss(images, labels)
        loss.backward()
        self.update()
        return loss

    def train(self):
        losses = []
        for images, labels in itertools.islice(self.loader, STEPS):
            loss = self.compiled_step(images, labels)
            xm.add_step_closure(lambda loss: losses.append(loss.item()), args=(loss,))
        torch_xla.sync()
        xm.wait_device_ops()
        assert_close(losses, expected_losses(), rtol=self.tolerance, atol=0)


class MixedPrecision(Plain):
    optimizer_class, tolerance = syncfree.SGD, 2**-7  # a last place of bfloat16

    def loss(self, images, labels):
        with autocast(self.device):
            assert self.model[0](images).dtype == torch.bfloat16
            return super().loss(images, labels)


class OwnAllReduce(Plain):
    def update(self):
        xm.optimizer_step(self.optimizer)


class Replicated(Plain):
    def __init__(self):
        super().__init__()
        dist.init_process_group("xla", init_method="xla://")
        self.model = DistributedDataParallel(
            self.model, gradient_as_bucket_view=True, broadcast_buffers=False
        )


def replica(index):
    assert xr.world_size() == 2
    OwnAllReduce().train()
    Replicated().train()


if __name__ == "__main__":
    if sys.argv[1:] == ["ddp"]:
        torch_xla.launch(replica, args=())
    else:
        Plain().train()
        MixedPrecision().train()
    print("all passed")
