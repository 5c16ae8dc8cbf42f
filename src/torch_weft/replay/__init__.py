"""`compile`: records a step once, and replays it while its guards hold."""
