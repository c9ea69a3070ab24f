"""Errors that are the user's to mend. Each is shown as one line, with no traceback."""


class UserError(Exception):
    status = 1


class BadSetting(UserError):
    status = 2


class CannotTell(UserError):
    status = 3
