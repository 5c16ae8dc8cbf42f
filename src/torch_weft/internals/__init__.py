"""The private names of PyTorch and JAX that the package relies on, each with its reason."""
