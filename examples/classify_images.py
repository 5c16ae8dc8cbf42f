"""Train a small convolutional network to tell discs, squares, rings and crosses apart.

The images are drawn on the fly, so nothing is downloaded.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_weft

SIZE = 16


def draw_shapes(count):
    """Noisy images of one shape each, at a random place and size."""
    axis = torch.linspace(-1, 1, SIZE)
    centre = torch.empty(2, count, 1, 1).uniform_(-0.25, 0.25)
    radius = torch.empty(count, 1, 1).uniform_(0.5, 0.75)
    x, y = ((axis - centre[0]) / radius).abs(), ((axis[:, None] - centre[1]) / radius).abs()
    disc, square = x.hypot(y) < 1, x.maximum(y) < 1
    shapes = torch.stack([disc, square, disc & (x.hypot(y) > 0.6), square & (x.minimum(y) < 0.3)])
    labels = torch.randint(len(shapes), (count,))
    images = shapes[labels, torch.arange(count)] + 0.2 * torch.randn(count, SIZE, SIZE)
    return TensorDataset(images[:, None], labels)


def stage(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--images", type=int, default=2048)
    parser.add_argument("--workers", type=int, default=0)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    loader = DataLoader(
        draw_shapes(args.images), 32, shuffle=True, num_workers=args.workers, pin_memory=True
    )
    test_images, test_labels = torch_weft.to_device(draw_shapes(256).tensors)
    head = nn.Linear(16 * (SIZE // 4) ** 2, 4)
    model = nn.Sequential(stage(1, 8), stage(8, 16), nn.Flatten(), head).to("weft")
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)

    for epoch in range(1, args.epochs + 1):
        model.train()
        for batch in loader:
            images, labels = (tensor.to("weft", non_blocking=True) for tensor in batch)
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
        with torch.inference_mode():
            correct = model.eval()(test_images).argmax(1) == test_labels
        print(f"epoch {epoch}: accuracy {correct.float().mean().item():.3f}")


if __name__ == "__main__":
    main()
