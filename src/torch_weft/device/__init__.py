"""The device as users see it: `torch.weft`, streams, autocast, sparse and nested tensors."""
