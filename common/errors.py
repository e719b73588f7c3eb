"""The ways an attempt can end, other than by finishing."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from common.credentials import without_credentials


class ExitStatus(IntEnum):
    FINISHED = 0
    FAILED = 1
    REFUSED = 2
    STOPPED = 75


class ExplainedError(Exception):
    """An error that the user can act on. It is shown without a traceback."""

    def __init__(self, cause: str, remedy: str) -> None:
        cause, remedy = without_credentials((cause, remedy))
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy
        # Set once every rank has been told, so that rank 0 alone needs to show it.
        self.known_to_all = False

    @property
    def message(self) -> str:
        return f"{'Refused' if isinstance(self, Refusal) else 'Failed'}: {self}"

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}"


class Refusal(ExplainedError):
    """Bad input, found before any training."""


class Failure(ExplainedError):
    """The attempt cannot go on."""


class Setback(Failure):
    """A failure that another attempt may well not have."""


class PeerLost(Exception):
    """A collective broke. The real cause lies with another rank, or with the network."""


class Interrupted(Exception):
    """A stop was requested before training began, so there is nothing to save."""


@contextmanager
def refusing_os_errors(action: str, remedy: str) -> Iterator[None]:
    """`action` completes "Cannot ...", as in "write out.zip"."""
    try:
        yield
    except OSError as error:
        raise Refusal(f"Cannot {action}: {error.strerror or error}.", remedy) from None
