"""The errors that a user is meant to see, each with its exit status."""


class ExportError(Exception):
    """Base of every error whose message names the cause and the fix."""

    exit_status = 2


class InputError(ExportError):
    """Bad input or usage."""


class CheckFailed(ExportError):
    """Verification, the quality gate or a platform rule said no."""

    exit_status = 1
