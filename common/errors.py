"""The ways an attempt can end, other than by finishing."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from common.credentials import without_credentials

# CUDA's words for a fault of the card or driver. Asserts and illegal addresses are the code's.
_HARDWARE = re.compile(
    r"\bECC\b|uncorrectable|\bNVLink error|fallen off the bus|GPU is lost|launch timed out"
    r"|(?:CUDA|driver) error: (?:unknown error|unspecified launch failure)|busy or unavailable"
    r"|system not yet initialized|NCCL error.*(?:remote process|unhandled system error)",
    re.IGNORECASE,
)
_OF_THE_SYSTEM = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EHOSTUNREACH)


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


class TransientFailure(Failure):
    """A failure that another attempt may well not have."""


class PeerLost(Exception):
    """A collective broke. The real cause lies with another rank, or with the network."""


class Interrupted(Exception):
    """A stop was requested before training began, so there is nothing to save."""


def is_transient(error: BaseException | None) -> bool:
    """Whether another attempt may well not have this error."""
    if isinstance(error, ExplainedError | PeerLost):
        return isinstance(error, TransientFailure | PeerLost)
    if isinstance(error, RuntimeError) and _HARDWARE.search(str(error)):
        return True
    if isinstance(error, OSError) and error.errno in _OF_THE_SYSTEM:
        return True
    return error is not None and is_transient(error.__cause__)


@contextmanager
def refusing_os_errors(action: str, remedy: str) -> Iterator[None]:
    """`action` completes "Cannot ...", as in "write out.zip"."""
    try:
        yield
    except OSError as error:
        raise Refusal(f"Cannot {action}: {error.strerror or error}.", remedy) from None
