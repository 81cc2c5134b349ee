"""Says once that an op is compiling, so that the wait does not look like a hang."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE_SECONDS = 3.0
_unsaid = threading.Lock()  # The one thread that takes it gives the notice.


@contextmanager
def noticing_slow_compilation(name: str) -> Iterator[None]:
    timer = threading.Timer(_PATIENCE_SECONDS, _say, [name])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _say(name: str) -> None:
    if _unsaid.acquire(blocking=False):
        logging.getLogger("q7x2").warning(
            "%s is compiling, which takes some seconds. Each op does so for its first few sizes, "
            "and then reuses the result.",
            name,
        )
