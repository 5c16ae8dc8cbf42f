"""Launches pending work before the default dtype changes: rules read it when they are lowered."""

from typing import Any

import torch

from torch_weft.runtime.session import session


def install() -> None:
    bindings: Any = torch._C
    set_default_dtype = bindings._set_default_dtype

    def cut_first(dtype: torch.dtype) -> None:
        if dtype != torch.get_default_dtype():
            session.cut_if_begun("the default dtype changed")
        set_default_dtype(dtype)

    bindings._set_default_dtype = cut_first
