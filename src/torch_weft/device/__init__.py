"""All that faces PyTorch: the registration of the device, its kernels and its tensors."""
