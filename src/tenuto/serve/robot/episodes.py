"""Which robots are in mid-episode, so that one whose session is lost can be told."""

import logging
import os
import secrets
import sqlite3
from pathlib import Path
from typing import Any, NamedTuple

from tenuto.identity import digest

REMEMBERED_IDS = 10_000

Key = tuple[str, str | None]
"""A tenant and a session id."""

_log = logging.getLogger(__name__)


class Episode(NamedTuple):
    turns: int
    """Of its session, at the robot's last reply."""
    before_restart: bool


def default_path(port: int) -> Path:
    """Robots know a server by its port, so the next server on that port is its successor."""
    home = os.environ.get("XDG_STATE_HOME") or Path("~/.local/state").expanduser()
    return Path(home) / "tenuto" / f"episodes-{port}.sqlite3"


class Episodes:
    """With a path, they outlive the server. Only hashes of ids and counts of turns are written."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self._run = secrets.token_hex(8)
        try:
            self._database = _connect(path)
        except (OSError, sqlite3.Error) as error:
            _log.warning(
                "cannot use %s (%s), so robots will not learn of episodes that a restart loses; "
                "set XDG_STATE_HOME to a folder that can be written",
                path,
                error,
            )
            self._database = _connect(None)

    def find(self, key: Key) -> Episode | None:
        rows = self._execute("SELECT turns, run FROM episodes WHERE key = ?", digest(key))
        return next((Episode(turns, run != self._run) for turns, run in rows), None)

    def record(self, key: Key, turns: int) -> None:
        if not turns:
            self.forget(key)
            return
        # A replaced row gets the highest rowid, so the lowest ones are the longest idle.
        self._execute("REPLACE INTO episodes VALUES (?, ?, ?)", digest(key), turns, self._run)
        self._execute(
            "DELETE FROM episodes WHERE rowid <= "
            "(SELECT rowid FROM episodes ORDER BY rowid DESC LIMIT 1 OFFSET ?)",
            REMEMBERED_IDS,
        )

    def forget(self, key: Key) -> None:
        self._execute("DELETE FROM episodes WHERE key = ?", digest(key))

    def _execute(self, statement: str, *values: object) -> list[Any]:
        try:
            return self._database.execute(statement, values).fetchall()
        except sqlite3.Error:  # A full disk is no reason to stop an arm.
            _log.exception("could not keep the record of robots' episodes")
            return []


def _connect(path: str | os.PathLike[str] | None) -> sqlite3.Connection:
    if path is not None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    database = sqlite3.connect(path or ":memory:", isolation_level=None, check_same_thread=False)
    # So a write survives the process without waiting for the disk, and can run on the event loop.
    database.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
        "CREATE TABLE IF NOT EXISTS episodes (key BLOB UNIQUE, turns INTEGER, run TEXT)"
    )
    return database
