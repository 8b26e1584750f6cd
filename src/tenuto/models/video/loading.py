"""Puts SmolVLM's vision tower in front of its language model."""

from pathlib import Path

from tenuto.errors import InvalidInput
from tenuto.models.chat.model import ChatModel
from tenuto.models.chat.window import Windows
from tenuto.models.video.images import Images
from tenuto.models.video.tokenizer import VideoTokenizer
from tenuto.models.video.tower import Tower
from tenuto.ops.model import Model


def with_vision(folder: Path, text: Model) -> ChatModel:
    if not (isinstance(text, ChatModel) and isinstance(text.context_policy, Windows)):
        raise InvalidInput(
            f"the language model in {folder} cannot take the fused path, which images need"
        )
    tower = Tower(folder, text.cache_device)
    tokenizer = VideoTokenizer(folder, tower.tokens)
    model = ChatModel(
        text.decoder,
        text.cache,
        tokenizer,
        {**text.identity, "vision": tower.identity},
        text.adapters,
        media=Images(tokenizer, tower),
        context_policy=text.context_policy,
        speculates=text.speculates,
    )
    model.arithmetic += f" {tower.arithmetic}"
    return model
