"""A compiled function that version 0.1.0 pickled names this module."""


class Usage:
    """What that version had learned of a function. It is dropped once it has been loaded."""
