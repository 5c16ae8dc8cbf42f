"""Runs what was recorded: cuts, compiles, caches, launches, interprets and transfers."""
