"""Random programs against the CPU: `python -m tests.fuzz --help`."""
