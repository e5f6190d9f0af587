"""What the command reports in one line, without a traceback."""


class UsageError(ValueError):
    """A mistake in a flag or a settings file."""
