class InputError(ValueError):
    """A fault in the user's settings or files. The command line prints it without a traceback."""


class BusyError(InputError):
    """Another process has the folder."""


class DivergedError(ArithmeticError):
    """Training or a model gave values that are not finite."""
