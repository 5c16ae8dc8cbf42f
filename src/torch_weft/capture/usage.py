"""A compiled function that version 0.1.0 pickled names this module."""

from torch_weft.replay.usage import Usage

__all__ = ["Usage"]
