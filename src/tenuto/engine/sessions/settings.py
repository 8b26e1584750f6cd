"""The settings that a session began with, which `reset` and resuming need again.

A session's `info` is in its manifests and outside the budget, so it has only a digest of a large
setting, such as messages with images. The setting itself is in a state object of the engine's.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tenuto.errors import InvalidInput
from tenuto.identity import digest
from tenuto.state.base import Value
from tenuto.store import SavepointRecord
from tenuto.store.deltas import parsing

LARGE = "_settings"
"""That object's name, which `State` refuses to models."""
LARGE_BYTES = 4096

Settings = Mapping[str, Any]


class _PathText(str):
    """A path as JSON has it, which a model that wants text can still tell from text."""

    def __fspath__(self) -> str:
        return str(self)


def as_json(settings: Settings) -> dict[str, Any]:
    """The settings as they will read back from the store, in any working directory."""
    return {name: _as_json(name, value) for name, value in settings.items() if value is not None}


def summary(settings: Settings) -> dict[str, Any]:
    """What `info` keeps."""
    return {name: _summary(value) for name, value in settings.items()}


def agrees(stored: object, given: object) -> bool:
    """A manifest may also have a large setting whole."""
    return stored in (given, _summary(given))


def pack_large(settings: Settings) -> bytes | None:
    large = {name: value for name, value in settings.items() if len(_text(value)) > LARGE_BYTES}
    return json.dumps(large).encode() if large else None


def restored(stored: Settings, large: Value | None) -> dict[str, Any]:
    """The whole settings, from a `summary` and the value of the object `LARGE`."""
    with parsing("the session's record of its settings"):
        return {**stored, **(json.loads(large.chunks[0].view()) if large and large.chunks else {})}


def trimmed(record: SavepointRecord) -> SavepointRecord:
    """Most sessions have no large setting, and their manifests name only the model's objects."""
    kept = {name: each for name, each in record.objects.items() if name != LARGE or each.chunks}
    return record._replace(objects=kept)


def _as_json(name: str, value: Any) -> Any:
    try:
        if isinstance(value, os.PathLike):
            return _PathText(Path(value).absolute())
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(
            f"a session's settings must be JSON data, and {name} is not ({error}); convert it, "
            "or send it in a turn if it is media"
        ) from error


def _text(value: object) -> str:
    return json.dumps(value, sort_keys=True)


def _summary(value: object) -> object:
    text = _text(value)
    return {"$digest": digest(text).hex()} if len(text) > LARGE_BYTES else value
