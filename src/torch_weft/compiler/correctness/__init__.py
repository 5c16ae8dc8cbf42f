"""The passes without which XLA would give other answers than PyTorch. None can be switched off."""
