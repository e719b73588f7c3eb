"""Progress and warnings of a command go to standard error, so that its result can be piped."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from common.credentials import without_credentials


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = "Warning: " if record.levelno >= logging.WARNING else ""
        print(warning + without_credentials(record.getMessage()), file=sys.stderr, flush=True)


@contextmanager
def logging_to_stderr(speaks: bool = True) -> Iterator[None]:
    log, handler = logging.getLogger("anyrank"), _Lines() if speaks else logging.NullHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
