"""Train through a Pallas kernel: SwiGLU, with a backward kernel of its own.

python examples/jax_kernel.py
"""

import jax
import torch
from jax.experimental import pallas as pl

import torch_weft

BLOCK_ROWS, WIDTH = 8, 128


def over_rows(kernel, result_count, *arrays):
    """Run `kernel` on each block of rows. On the CPU, Pallas can only be emulated."""
    block = pl.BlockSpec((BLOCK_ROWS, WIDTH), lambda index: (index, 0))
    return pl.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype)] * result_count,
        grid=(len(arrays[0]) // BLOCK_ROWS,),
        in_specs=[block] * len(arrays),
        out_specs=[block] * result_count,
        interpret=torch.weft.get_device_properties().platform == "cpu",
    )(*arrays)


def forward_kernel(gate, value, result):
    result[...] = jax.nn.silu(gate[...]) * value[...]


def backward_kernel(gate, value, grad, grad_gate, grad_value):
    sigmoid = jax.nn.sigmoid(gate[...])
    grad_gate[...] = grad[...] * value[...] * sigmoid * (1 + gate[...] * (1 - sigmoid))
    grad_value[...] = grad[...] * gate[...] * sigmoid


@jax.custom_vjp
def swiglu(gate, value):
    return over_rows(forward_kernel, 1, gate, value)[0]


swiglu.defvjp(
    lambda gate, value: (swiglu(gate, value), (gate, value)),
    lambda saved, grad: tuple(over_rows(backward_kernel, 2, *saved, grad)),
)


def train(device, activation, steps=20):
    torch.manual_seed(0)
    x = torch.randn(32, 16).to(device)
    target = x[:, :1] * x[:, 1:2]
    up, down = torch.nn.Linear(16, 2 * WIDTH).to(device), torch.nn.Linear(WIDTH, 1).to(device)
    optimizer = torch.optim.SGD([*up.parameters(), *down.parameters()], lr=0.1)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (down(activation(*up(x).chunk(2, dim=1))) - target).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main():
    losses = train("weft", lambda gate, value: torch_weft.call_jax(swiglu, gate, value))
    expected = train("cpu", lambda gate, value: torch.nn.functional.silu(gate) * value)
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    print(
        f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}, as with PyTorch's own operators"
    )
    return losses


if __name__ == "__main__":
    main()
