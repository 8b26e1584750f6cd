"""Starts an engine for a command that chats."""

import logging
from typing import TYPE_CHECKING, Any

from tenuto.cli.options import given
from tenuto.cli.terminal import note
from tenuto.errors import InvalidInput
from tenuto.startup import uncollected

if TYPE_CHECKING:
    from tenuto.api import Engine


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


_NOTES = _Notes()


@uncollected()
def open_chat_engine(model: str, **options: Any) -> "Engine":
    """Options that are None keep the engine's defaults."""
    note(f"Loading {model}")
    log = logging.getLogger("tenuto.models")  # It says which path the model takes, and why.
    log.setLevel(logging.INFO)
    log.addHandler(_NOTES)
    from tenuto.api import Engine
    from tenuto.models.chat.model import ChatModel

    engine = Engine(model, **given(**options))
    if not isinstance(engine.model, ChatModel):
        engine.close()
        raise InvalidInput(f"{model} is not a chat model; run it with `tenuto serve`")
    return engine
