"""Long runs, apart from `make test`: `python -m tests.soak`."""
