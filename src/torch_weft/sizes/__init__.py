"""Graphs that differ only in sizes, and the padded values with which one graph serves them all."""
