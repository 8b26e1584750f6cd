"""Lets long work on a thread end early, once whoever asked for it has stopped waiting."""

from collections.abc import Callable
from contextvars import ContextVar

is_cancelled: ContextVar[Callable[[], bool]] = ContextVar("is_cancelled", default=lambda: False)


def raise_if_cancelled() -> None:
    if is_cancelled.get()():
        raise Cancelled


class Cancelled(BaseException):
    """Not an `Exception`, so that no decoder's caller takes it for a damaged file."""
