"""All that names another library. Importing this declares the patches, which wait for theirs."""

from torch_weft.integrations import generation, hugging_face, quantized_weights, vision

# Under the launcher's `--cuda`, these refuse a device whose type is not "cuda".
INSIST_ON_CUDA = ("lightning", "lightning_fabric", "pytorch_lightning")

__all__ = ["generation", "hugging_face", "quantized_weights", "vision"]
