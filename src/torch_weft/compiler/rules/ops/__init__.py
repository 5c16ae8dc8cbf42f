"""The operator families. Every module here is imported with the package."""
