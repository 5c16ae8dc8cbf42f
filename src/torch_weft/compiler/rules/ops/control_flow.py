"""The node of a branch or a loop. `compiler/control_flow.py` has what it can hold."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_weft.compiler.rules.dtypes import Array
from torch_weft.compiler.rules.table import rule

# The operator only lends its schema: the dispatcher could not carry a graph.
torch.library.define("weft::control_flow", "(Tensor[] inputs, str flow) -> Tensor[]")
CONTROL_FLOW = torch.ops.weft.control_flow.default


def _infer(tensors: object, flow: Any) -> list[torch.Tensor]:
    return [
        torch.empty_strided(result.shape, result.strides, dtype=result.dtype, device="meta")
        for result in flow.results
    ]


@rule(CONTROL_FLOW, infer=_infer, probe=False, can_fail=True, is_wide=True)
def control_flow(arrays: Sequence[Array], flow: Any) -> list[Array]:
    return flow.lower(arrays)
