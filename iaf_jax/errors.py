"""The one kind of error that is the user's to fix."""


class UserError(ValueError):
    """A bad file, key or path. The message names it, the cause and the remedy; commands print no traceback."""
