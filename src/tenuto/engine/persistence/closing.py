"""The last writes of an engine, for sessions whose turns are only in its memory."""

import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tenuto.engine.persistence import snapshots
from tenuto.engine.persistence.residency import Residency
from tenuto.engine.persistence.spill_folder import temporary_disk
from tenuto.engine.sessions.history import History, latest_in_memory
from tenuto.errors import StoreError, TenutoError
from tenuto.store.disk import disk_errors

OUTAGE_SECONDS = 15.0
"""How long a store may go without taking a session, before it is given up."""
RETRY_SECONDS = 0.5

log = logging.getLogger("tenuto")


def write_all(residency: Residency, is_impatient: Callable[[], bool]) -> None:
    """Outwait a brief outage. Raise the first error once every session has had its try."""
    deadline = time.monotonic() + OUTAGE_SECONDS
    waiting, failures = _unwritten(residency), dict[History, TenutoError]()
    while waiting:
        for history in waiting:
            began = time.monotonic()
            try:
                residency.publish(history)
                failures.pop(history, None)
                deadline = time.monotonic() + OUTAGE_SECONDS
            except TenutoError as error:
                failures[history] = error
                # A bucket that is down takes many seconds to refuse each session.
                if time.monotonic() > max(deadline, began + RETRY_SECONDS):
                    break
        if time.monotonic() > deadline or is_impatient():
            break
        if waiting := [each for each in failures if isinstance(failures[each], StoreError)]:
            time.sleep(RETRY_SECONDS)
    if failures:
        raise next(iter(failures.values()))


def write_or_rescue(residency: Residency, is_impatient: Callable[[], bool]) -> None:
    """For an engine that was never closed, or could not be: no caller is left to try again."""
    try:
        write_all(residency, is_impatient)
    except TenutoError as error:
        log.error("sessions could not be written to the store: %s", error)
        for history in _unwritten(residency):
            _rescue(residency, history)


def _unwritten(residency: Residency) -> list[History]:
    sessions = [] if residency.storage.is_private else residency.sessions()
    return [each for each in sessions if (each.arrived or each.dirty) and not each.temporary]


def _rescue(residency: Residency, history: History) -> None:
    what = f"session {history.id!r}" + (f" of tenant {history.tenant!r}" if history.tenant else "")
    with history.lock:
        # Spilled history is in the store, which cannot be relied on.
        whole = history.savepoints
        history.savepoints = latest_in_memory(whole) or whole
        try:
            with disk_errors("the temporary folder (TMPDIR)"):
                folder = Path(tempfile.mkdtemp(prefix="tenuto-rescued-", dir=temporary_disk()))
            snapshots.save(residency, history, path := folder / "session.tenuto")
            log.error("%s is saved as %s; open it with engine.load", what, path)
        except TenutoError as error:
            log.error("%s has lost its latest turns: %s", what, error)
        finally:
            history.savepoints = whole
