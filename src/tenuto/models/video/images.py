"""Images in a chat's messages. Each is encoded once, and the session keeps its rows."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tenuto.errors import InvalidInput
from tenuto.media.image import Pixels
from tenuto.memory.layout import PAGE_TOKENS
from tenuto.memory.window import Window
from tenuto.models.chat.media import Media
from tenuto.models.chat.messages import (
    Part,
    ReadMedia,
    image_ids,
    parse_content,
    parse_messages,
    parts_of,
)
from tenuto.models.chat.request import Request, overflow
from tenuto.models.chat.transcript import Transcript
from tenuto.models.chat.turn import ChatTurn
from tenuto.models.text.forward import Embed
from tenuto.models.video.album import Album, Survey
from tenuto.models.video.recall import KEY_LENGTH, Recall
from tenuto.models.video.tokenizer import VideoTokenizer, image_tokens
from tenuto.models.video.tower import Tower
from tenuto.ops.migration import StoredState
from tenuto.ops.model import Turn
from tenuto.ops.work import Call
from tenuto.state import LatentBuffer, RetrievalStore, State
from tenuto.state.base import StateObject
from tenuto.state.blob import Blob

RECALLED_WINDOWS = 4
FEWEST_FRAMES_KEPT = 32
# The window moves a page at a time, and goes on moving during the reply.
REPLY_MARGIN = 2 * PAGE_TOKENS


class ImageState(State):
    images: LatentBuffer
    """`{"id", "rows"}` each. Those that a session begins with have `pixels` in place of `rows`
    until its first turn."""
    frames: RetrievalStore
    """Under a window, the latest images again, also those that the window has left."""


class Images(Media):
    sees = True
    settings = ("recall",)

    def __init__(self, tokenizer: VideoTokenizer, tower: Tower) -> None:
        self.tokenizer, self.tower = tokenizer, tower

    def objects(self) -> dict[str, StateObject]:
        return {"images": LatentBuffer(), "frames": RetrievalStore()}

    def start(self, state: State, settings: Mapping[str, Any], window: Window | None) -> None:
        if not window:
            if "recall" in settings:
                raise InvalidInput("recall is for frames that leave a window; give window= too")
            return
        in_window = window.total // self.tokenizer.image_length
        kept = settings.get("recall", max(RECALLED_WINDOWS * in_window, FEWEST_FRAMES_KEPT))
        if type(kept) is not int or kept < 0:
            raise InvalidInput(f"recall must be a number of frames from 0 up, not {kept!r:.40}")
        if kept:
            _own(state).frames.allocate(kept)
        else:
            _own(state).frames.reset()

    def check(self, state: State) -> None:
        own = _own(state)
        for image in own.images.view():
            self._check_image(image)
        if not own.frames.resident:
            return
        for key, image in own.frames.view():
            self._check_image(image)
            if len(key) != KEY_LENGTH or "rows" not in image:
                raise ValueError("a frame is not one that this model makes")

    def migrate(self, state: State, stored: StoredState) -> None:
        if "vision" not in stored.changed:
            stored.copy_to(state, "images", "frames")
            return
        # Those in its settings are there again, as pixels.
        lost = set(image_ids(state.messages.view())).difference(_by_id(_own(state).images))
        if lost or stored.holds("frames"):
            raise ValueError("it keeps its images only as another vision tower encoded them")

    def reader(self, state: State | None = None) -> ReadMedia:
        return Album(self.tower.fit) if state is None else partial(self._read_into, _own(state))

    def survey(self, messages: object, content: object) -> None:
        parse_messages(messages or [], read := Survey())
        if content is not None:
            parse_content(content, "the message", read)

    def growth(self, request: Request) -> tuple[int, int]:
        count = len(image_ids(request.messages))
        rows = count * self.tower.tokens * self.tower.hidden * 4
        return count * self.tokenizer.image_length, rows

    def encode(self, turn: ChatTurn) -> Turn[None]:
        state, model, ids = _own(turn.state), turn.model, image_ids(turn.transcript.read())
        tokens = len(ids) * self.tokenizer.image_length
        if tokens >= model.max_context and not (turn.window or turn.options.truncate_to):
            raise overflow(f"{len(ids)} images of {tokens} tokens", model.max_context)
        album, recalls = turn.request.media, turn.window and state.frames.resident
        held = {image["id"]: image for image in state.images.view()}
        stored = {image["id"]: image for _, image in state.frames.view()} if recalls else {}
        for id in dict.fromkeys(ids):
            if "rows" in held.get(id, {}):
                continue
            if id in stored:
                state.images.append(stored[id])
                continue
            image = album.held.get(id) or held.get(id, {})
            if "rows" in image:
                encoded = Blob.of(image, state.images.budget)
            elif (pixels := album.pixels.get(id, image.get("pixels"))) is None:
                raise _unknown(id)
            else:
                encoded = yield Call(
                    self._encode,
                    (id, pixels),
                    cost=model.step_tokens // 2,
                    key=(id, turn.options.cache_salt),
                    cached=not turn.window,  # An endless stream's frames would only fill the cache.
                )
            state.images.append(encoded)
            if recalls:
                recall = Recall(model.decoder, self.tokenizer)
                key = yield from recall.key(state.kv.pool, id, self._embedder([encoded.view()]))
                state.frames.add(key, encoded)

    def show(self, turn: ChatTurn) -> Turn[Transcript]:
        recalled, last = (yield from self._recall(turn)), turn.transcript.last
        if not (recalled and last):
            return turn.transcript
        # They are in this prompt alone: the turn ends by cutting the cache back to before them.
        _own(turn.state).images.extend(recalled)
        *before, question = parts_of(last)
        parts = [{"type": "image", "id": image["id"]} for image in reversed(recalled)]
        return turn.transcript.with_last(last | {"content": [*before, *parts, question]})

    def embedder(self, state: State) -> Embed:
        return self._embedder(_own(state).images.view())

    def prune(self, state: State, transcript: Transcript) -> None:
        images = _own(state).images
        held = _by_id(images)
        images.allocate()
        images.extend(held[id] for id in dict.fromkeys(image_ids(transcript.read())))

    def _recall(self, turn: ChatTurn) -> Turn[list[Any]]:
        """The frames that the last message asks about, unless the best of them is in view."""
        window, frames, last = turn.window, _own(turn.state).frames, turn.transcript.last
        if not (window and len(frames) and last and last["role"] == "user"):
            return []
        question = parts_of(last)[-1].get("text", "")
        found = Recall(turn.model.decoder, self.tokenizer).search(frames, question)
        if not found:
            return []
        tokens = (yield from turn.encode(turn.transcript)).tokens
        if turn.context.skipped + len(tokens) <= window.total:
            return []
        room = max(window.total - window.first - REPLY_MARGIN, self.tokenizer.image_length)
        in_view = set(tokens[-room:])

        def is_gone(image: dict[str, Any]) -> bool:
            return image_tokens(image["id"], self.tower.tokens)[0] not in in_view

        if not is_gone(found[0]):
            return []
        return list(filter(is_gone, found))[: room // self.tokenizer.image_length]

    def _encode(self, items: list[tuple[str, Pixels]]) -> list[dict[str, Any]]:
        ids, fitted = zip(*items, strict=True)
        encoded = zip(ids, self.tower.encode(fitted), strict=True)
        return [{"id": id, "rows": rows.numpy()} for id, rows in encoded]

    def _embedder(self, images: Sequence[dict[str, Any]]) -> Embed:
        @cache
        def find_places() -> dict[int, tuple[NDArray[np.float32], int]]:
            """For each token of an image, that image's rows and which of them is the token's."""
            return {
                token: (image["rows"], at)
                for image in images
                if "rows" in image
                for at, token in enumerate(image_tokens(image["id"], self.tower.tokens))
            }

        def embed(tokens: list[int]) -> NDArray[np.float32] | None:
            if min(tokens) >= 0:
                return None
            places = find_places()
            return np.stack([rows[at] for rows, at in (places[t] for t in tokens if t < 0)])

        return embed

    def _read_into(self, state: ImageState, media: object, where: str) -> list[Part]:
        album = Album(self.tower.fit)
        parts, held = album(media, where), _by_id(state.images)
        for id in dict.fromkeys(part["id"] for part in parts if part["id"] not in held):
            if id not in album.pixels:
                raise _unknown(id)
            state.images.append({"id": id, "pixels": album.pixels[id]})
        return parts

    def _check_image(self, image: object) -> None:
        shape = (self.tower.tokens, self.tower.hidden)
        match image:
            case {"id": str(), "rows": np.ndarray(dtype=np.float32) as rows} if rows.shape == shape:
                return
            case {"id": str(), "pixels": np.ndarray(dtype=np.uint8), **rest} if not rest:
                return
        raise ValueError("an image is not as this model keeps it")


def _own(state: State) -> ImageState:
    return cast(ImageState, state)


def _by_id(images: LatentBuffer) -> dict[str, Any]:
    return {handle.view()["id"]: handle for handle in images.handles()}


def _unknown(id: str) -> InvalidInput:
    return InvalidInput(f"this session holds no image {id!r}; send the image itself, not its id")
