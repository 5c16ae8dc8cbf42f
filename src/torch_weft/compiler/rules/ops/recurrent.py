"""The LSTM and GRU cells that PyTorch calls on accelerators, and their gradients.

They have no CPU kernel to run cold code with, so they are composites. A cell's workspace is only
read by its own gradient.
"""

from torch import Tensor, addcmul, cat, zeros_like

from torch_weft.compiler.rules.table import aten, composite


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _check_gates(input_gates: Tensor, hidden_gates: Tensor, state: Tensor, count: int) -> None:
    if state.ndim != 2 or not (
        input_gates.shape == hidden_gates.shape == (state.shape[0], count * state.shape[1])
    ):
        raise RuntimeError(
            f"Expected a 2-dimensional state and {count} gates for each of its elements, but got a "
            f"state of size {list(state.shape)} and gates of sizes {list(input_gates.shape)} and "
            f"{list(hidden_gates.shape)}"
        )


def _lstm_activations(gates: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    admit, keep, candidate, emit = gates.chunk(4, 1)
    return admit.sigmoid(), keep.sigmoid(), candidate.tanh(), emit.sigmoid()


@composite(aten._thnn_fused_lstm_cell.default, probe=False)
def lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None,
    hidden_bias: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    _check_gates(input_gates, hidden_gates, cell, 4)
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, keep, candidate, emit = _lstm_activations(gates)
    new_cell = addcmul(keep * cell, admit, candidate)
    return emit * new_cell.tanh(), new_cell, gates


@composite(aten._thnn_fused_lstm_cell_backward_impl.default, probe=False)
def lstm_cell_backward(
    grad_hidden: Tensor | None,
    grad_cell: Tensor | None,
    cell: Tensor,
    new_cell: Tensor,
    gates: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    if grad_hidden is None and grad_cell is None:
        return None, None, None
    grad_hidden = zeros_like(new_cell) if grad_hidden is None else grad_hidden
    admit, keep, candidate, emit = _lstm_activations(gates)
    squashed = new_cell.tanh()
    total = _biased(aten.tanh_backward(grad_hidden * emit.conj(), squashed), grad_cell)
    parts = [
        aten.sigmoid_backward(total * candidate.conj(), admit),
        aten.sigmoid_backward(total * cell.conj(), keep),
        aten.tanh_backward(total * admit.conj(), candidate),
        aten.sigmoid_backward(grad_hidden * squashed.conj(), emit),
    ]
    grad_gates = cat(parts, 1)
    return grad_gates, total * keep.conj(), grad_gates.sum(0) if has_bias else None


@composite(aten._thnn_fused_gru_cell.default, probe=False)
def gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None,
    hidden_bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    _check_gates(input_gates, hidden_gates, hidden, 3)
    input_reset, input_keep, input_new = _biased(input_gates, input_bias).tensor_split(3, 1)
    hidden_reset, hidden_keep, hidden_new = _biased(hidden_gates, hidden_bias).tensor_split(3, 1)
    reset, keep = (input_reset + hidden_reset).sigmoid(), (input_keep + hidden_keep).sigmoid()
    new = addcmul(input_new, reset, hidden_new).tanh()
    gap = hidden - new
    return addcmul(new, keep, gap), cat([reset, keep, new, gap, hidden_new], 1)


@composite(aten._thnn_fused_gru_cell_backward.default, probe=False)
def gru_cell_backward(grad: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    reset, keep, new, gap, hidden_new = workspace.tensor_split(5, 1)
    grad_hidden = grad * keep.conj()
    grad_keep = aten.sigmoid_backward(grad * gap.conj(), keep)
    grad_new = aten.tanh_backward(grad - grad_hidden, new)
    grad_reset = aten.sigmoid_backward(grad_new * hidden_new.conj(), reset)
    grad_gates = [
        cat([grad_reset, grad_keep, last], 1) for last in (grad_new, grad_new * reset.conj())
    ]
    return *grad_gates, grad_hidden, *(g.sum(0) if has_bias else None for g in grad_gates)
