"""`dry_run`: a step, compiled for a device that is absent."""
