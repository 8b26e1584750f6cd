"""Puts SmolVLM's vision tower in front of its language model."""

from pathlib import Path

from tenuto.errors import InvalidInput
from tenuto.models.chat.model import ChatModel
from tenuto.models.video.model import VideoChat
from tenuto.models.video.tokenizer import VideoTokenizer
from tenuto.models.video.tower import Tower
from tenuto.ops.model import Model


def with_vision(folder: Path, text: Model) -> VideoChat:
    if not isinstance(text, ChatModel):
        raise InvalidInput(
            f"the language model in {folder} cannot take the fused path, which images need"
        )
    tower = Tower(folder, text.cache_device)
    return VideoChat(text, VideoTokenizer(folder, tower.tokens), tower)
