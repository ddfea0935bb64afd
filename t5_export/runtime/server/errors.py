"""What goes wrong, in terms that each protocol then puts in its own shape."""

from ..api.errors import RowError


class CannotServe(Exception):
    """A flag, an address or a version is unusable. The message names the cause and the fix."""


class Refusal(Exception):
    """A request that gets an error for its answer."""

    def __init__(self, status: int, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.parameter = parameter  # The field at fault, by the client's name for it.
        self.headers: dict[str, str] = {}


class BadRequest(Refusal, ValueError):
    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(400, message, parameter)


class TooLarge(BadRequest):
    def __init__(self, message: str, parameter: str | None = None) -> None:
        Refusal.__init__(self, 413, message, parameter)


def naming_the_row(error: ValueError, inputs: int, copies: int = 1) -> ValueError:
    """Says which of several inputs is at fault, if the model has told. Each was `copies` rows."""
    if isinstance(error, RowError) and inputs > 1:
        return ValueError(f"the input at index {error.row // copies}: {error}")
    return error
