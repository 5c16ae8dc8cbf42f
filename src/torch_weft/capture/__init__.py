"""Records a step once and replays it: `compile`, the `torch.compile` backend, and `export`."""
