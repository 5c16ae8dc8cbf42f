"""`weft script.py`: runs a program that does not import this package, even one for CUDA."""
