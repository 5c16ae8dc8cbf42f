"""Paths that a release gave out, and that must stay: in the manual, and in saved models."""
