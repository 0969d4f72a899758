"""The one error that a user can mend: the command line prints it without a traceback."""


class InputError(ValueError):
    """A parameter, file or request that can't be used. The message gives the cause."""
