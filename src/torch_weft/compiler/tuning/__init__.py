"""The passes that only make a program faster, each kept for a measured gain."""
