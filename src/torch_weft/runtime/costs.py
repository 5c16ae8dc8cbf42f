"""What a graph would cost to compile, from its nodes alone."""

import collections
import math

from torch_weft.graph.nodes import Builtin, Call, Graph

# Of one core. The benchmark's models are within a factor of two of this.
_SECONDS_PER_NODE = 0.008
_TINY_BYTES = 64 << 10
_LONGEST_CHAIN_OF_WRITES = 128


def compile_seconds(graph: Graph) -> float:
    """Infinite for a long chain of tiny writes: XLA's time grows with its square, or faster."""
    calls = {slot: graph.calls[slot] for slot in graph.needed()}
    chains = collections.Counter[int]()
    for slot, call in calls.items():
        if graph.operands[slot]:
            chains[slot] = chains[graph.operands[slot][0]] + _is_tiny_write(call)
    if max(chains.values(), default=0) > _LONGEST_CHAIN_OF_WRITES:
        return math.inf
    return _SECONDS_PER_NODE * len(calls)


def _is_tiny_write(call: Call) -> bool:
    return call.op is Builtin.WRITE_VIEW and call.inputs[1].nbytes < _TINY_BYTES
