"""The errors that a user can put right."""


class UserError(ValueError):
    """A mistake in a config, a file or a call. The message gives the cause and the fix.

    Commands print it with no traceback and exit with status 2.
    """


class NotFiniteError(UserError, FloatingPointError):
    """Raised on every rank, before any weight has moved."""
