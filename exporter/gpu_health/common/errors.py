"""Errors that the user can fix. Each is shown as one line with no traceback, and `status` is the exit status."""


class UserError(Exception):
    status = 1


class BadSetting(UserError):
    status = 2


class CannotTell(UserError):
    """The command could not find out the answer, for example because the daemon does not respond."""

    status = 3
