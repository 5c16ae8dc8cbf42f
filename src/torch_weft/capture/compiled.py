"""A model that was pickled while compiled names this module."""

from torch_weft.replay.compiled import CompiledFunction, compile

__all__ = ["CompiledFunction", "compile"]
