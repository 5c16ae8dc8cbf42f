"""The classes of operators and types that several passes speak of."""

import torch

from torch_weft.compiler.rules.table import aten

WIDE_FLOATS = (torch.float32, torch.float64)
CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, *CONVOLUTIONS)
