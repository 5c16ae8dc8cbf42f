"""From a graph to an XLA program. It imports nothing of the runtime."""
