"""Makes a command start sooner."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """Loading a model makes a million objects that last, and next to no garbage.

    No collection looks through them meanwhile, and none pauses a reply to do so later.
    """
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()
