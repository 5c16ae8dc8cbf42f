"""What was recorded: layouts, cells, the tape and its graphs. Imports no JAX."""
