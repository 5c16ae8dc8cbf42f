"""`explain()`: turns what `diagnostics` has noted, and the scheduler knows, into advice."""
