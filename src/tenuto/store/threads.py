"""Requests side by side, on threads that end with the call."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def side_by_side(
    function: Callable[[T], R], items: Iterable[T], helpers: threading.Semaphore
) -> list[R]:
    """`map`, by the caller and as many threads as `helpers` can spare. An error stops the rest.

    The caller needs no helper, so calls may nest. Unlike an executor's, they also work while the
    interpreter exits, when an engine that was never closed writes its sessions.
    """
    waiting = deque(enumerate(items))
    results: dict[int, R] = {}
    errors: list[BaseException] = []
    threads: list[threading.Thread] = []

    def run_next() -> None:
        try:
            index, item = waiting.popleft()
        except IndexError:
            return
        try:
            results[index] = function(item)
        except BaseException as error:
            errors.append(error)
            waiting.clear()

    def assist() -> None:
        while waiting:
            run_next()
        helpers.release()

    try:
        while waiting:
            while len(waiting) > 1 and helpers.acquire(blocking=False):
                thread = threading.Thread(target=assist, name="tenuto-request")
                try:
                    thread.start()
                except RuntimeError:  # The interpreter is exiting, or the system has no more.
                    helpers.release()
                    break
                threads.append(thread)
            run_next()
    finally:
        waiting.clear()
        for thread in threads:
            thread.join()
    if errors:
        del errors[1:]
        raise errors.pop()  # Left in the list, it would keep the items alive in a cycle.
    return [results[index] for index in range(len(results))]
