"""A chat whose messages may hold images. Each is encoded once, and the session keeps its rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenuto.errors import InvalidInput
from tenuto.media.image import Pixels
from tenuto.memory.layout import PAGE_TOKENS
from tenuto.memory.prefix import common_prefix
from tenuto.models.chat.context import Context, Prompt
from tenuto.models.chat.conversation import Request
from tenuto.models.chat.messages import Message, Part, ReadMedia, image_ids, parse_content, parts_of
from tenuto.models.chat.model import ChatModel
from tenuto.models.chat.options import Options
from tenuto.models.chat.receipts import Receipt
from tenuto.models.chat.transcript import Transcript
from tenuto.models.video.album import Album
from tenuto.models.video.recall import KEY_LENGTH, Recall
from tenuto.models.video.tokenizer import VideoTokenizer, image_tokens
from tenuto.models.video.tower import Tower
from tenuto.ops.forward import Embed
from tenuto.ops.model import Turn, prepared_by, refuse_unknown, verb
from tenuto.ops.reply import Reply, Usage
from tenuto.ops.work import Call
from tenuto.state import LatentBuffer, PagePool, RetrievalStore
from tenuto.state.base import StateObject

RECALLED_WINDOWS = 4
FEWEST_FRAMES_KEPT = 32
# The window moves a page at a time, and goes on moving during the reply.
REPLY_MARGIN = 2 * PAGE_TOKENS


class VideoChat(ChatModel):
    """The state's `images` are `{"id", "rows"}`; those that a session begins with have `pixels`
    in place of `rows` until its first turn. Under a window, `frames` has the latest of them too,
    and goes on holding those that the window has left."""

    settings = (*ChatModel.settings, "recall")
    tokenizer: VideoTokenizer

    def __init__(self, text: ChatModel, tokenizer: VideoTokenizer, tower: Tower) -> None:
        identity = {**text.identity, "vision": tower.identity}
        super().__init__(text.decoder, tokenizer, identity, text.adapters)
        self.tower = tower
        self.arithmetic += f" {tower.arithmetic}"

    def cache_objects(self, pool: PagePool) -> dict[str, StateObject]:
        return {**super().cache_objects(pool), "images": LatentBuffer(), "frames": RetrievalStore()}

    def check_cache(self, state: Any) -> None:
        super().check_cache(state)
        for image in state.images.view():
            self._check_image(image)
        for key, image in state.frames.view() if state.frames.resident else ():
            self._check_image(image)
            if len(key) != KEY_LENGTH or "rows" not in image:
                raise ValueError("a frame is not one that this model makes")

    def start(self, state: Any, /, **settings: Any) -> None:
        super().start(state, **settings)
        if not (window := self.window(state)):
            if "recall" in settings:
                raise InvalidInput("recall is for frames that leave a window; give window= too")
            return
        in_window = window.total // self.tokenizer.image_length
        kept = settings.get("recall", max(RECALLED_WINDOWS * in_window, FEWEST_FRAMES_KEPT))
        if type(kept) is not int or kept < 0:
            raise InvalidInput(f"recall must be a number of frames from 0 up, not {kept!r:.40}")
        state.frames.allocate(kept) if kept else state.frames.reset()

    def reader(self, state: Any = None) -> ReadMedia:
        return Album(self.tower.fit) if state is None else partial(self._read_into, state)

    def turn_bytes(self, request: Request, /) -> int:
        count = len(image_ids(request.messages))
        tokens = min(count * self.tokenizer.image_length, self.max_context)
        rows = count * self.tower.tokens * self.tower.hidden * 4
        return super().turn_bytes(request) + (count and rows + self.cache_bytes(tokens))

    def _prepare_frames(self, media: Any, /, **options: Any) -> Request:
        refuse_unknown("option", options, ("idempotency_key", "cache_salt"))
        parsed, album = Options.parse(options, self.vocab_size), self.reader()
        content = parse_content(media, "media", album)
        if isinstance(content, str) or any(part["type"] != "image" for part in content):
            raise InvalidInput(
                "observe takes images or video, such as a pathlib.Path; text goes to send"
            )
        receipt = Receipt.of([{"observed": content}], parsed)
        parsed = replace(parsed, max_tokens=1)  # So that it waits for no room for a reply.
        return Request([{"role": "user", "content": content}], parsed, receipt, media=album)

    @verb
    @prepared_by(_prepare_frames)
    def observe(self, state: Any, request: Request, /, **_: Any) -> Turn[Usage]:
        options, receipt = request.options, request.receipt
        if receipt and (reply := receipt.find(state.receipts)):
            return reply.usage
        transcript = Transcript(state.messages, request.messages)
        yield from self._encode_new(state, request, transcript.messages)
        prompt = self.prompt(state, request, transcript.messages)
        # The message stays open for more frames, or for a question.
        coming = self.continued(state, options, transcript.messages)
        del prompt.tokens[common_prefix(prompt.tokens, coming) :]
        scoring, tokens = self.score(state, prompt), prompt.context.forgotten + len(prompt.tokens)
        yield scoring
        usage = Usage(tokens, max(tokens - scoring.computed, 0), 0)
        yield from self.remember(state, options, transcript, prompt, scoring)
        if receipt:
            receipt.keep(state.receipts, Reply("", [], [], "stop", usage))
        return usage

    def show(self, state: Any, request: Request, messages: list[Message]) -> Turn[list[Message]]:
        yield from self._encode_new(state, request, messages)
        recalled = self._recall(state, request.options, messages)
        if not recalled:
            return messages
        # They are in this prompt alone: the turn ends by cutting the cache back to before them.
        state.images.extend(recalled)
        *before, question = parts_of(messages[-1])
        parts = [{"type": "image", "id": image["id"]} for image in reversed(recalled)]
        return [*messages[:-1], messages[-1] | {"content": [*before, *parts, question]}]

    def embedder(self, state: Any) -> Embed | None:
        return self._embedder(state.images.view())

    def remember(
        self, state: Any, options: Options, transcript: Transcript, prompt: Prompt, scoring: Any
    ) -> Turn[int]:
        dropped = yield from super().remember(state, options, transcript, prompt, scoring)
        held = _by_id(state.images)
        state.images.allocate()
        state.images.extend(held[id] for id in dict.fromkeys(image_ids(transcript.messages)))
        return dropped

    def _encode_new(self, state: Any, request: Request, messages: list[Message]) -> Turn[None]:
        ids, endless = image_ids(messages), self.window(state) is not None
        if (tokens := len(ids) * self.tokenizer.image_length) >= self.max_context and not endless:
            raise self._overflow(f"{len(ids)} images of {tokens} tokens")
        recalls = endless and state.frames.resident
        held = {image["id"]: image for image in state.images.view()}
        stored = {image["id"]: image for _, image in state.frames.view()} if recalls else {}
        for id in dict.fromkeys(ids):
            if "rows" in (image := held.get(id, {})):
                continue
            if id in stored:
                state.images.append(stored[id])
                continue
            if (pixels := request.media.pixels.get(id, image.get("pixels"))) is None:
                raise _unknown(id)
            key, cost = (id, request.options.cache_salt), self.step_tokens // 2
            # The frames of an endless stream would only fill the cache.
            encoded = yield Call(self._encode, (id, pixels), cost=cost, key=key, cached=not endless)
            state.images.append(encoded)
            if recalls:
                recall, embed = (
                    Recall(self.decoder, self.tokenizer),
                    self._embedder([encoded.view()]),
                )
                state.frames.add((yield from recall.key(state.kv.pool, id, embed)), encoded)

    def _recall(self, state: Any, options: Options, messages: list[Message]) -> list[Any]:
        """The frames that the last message asks about, unless the best of them is in view."""
        window = self.window(state)
        if not (window and len(state.frames) and messages[-1]["role"] == "user"):
            return []
        question = parts_of(messages[-1])[-1].get("text", "")
        if not (found := Recall(self.decoder, self.tokenizer).search(state.frames, question)):
            return []
        tokens = self.render(state, options, messages)
        room = max(window.total - window.first - REPLY_MARGIN, self.tokenizer.image_length)
        if Context.read(state.context).skipped + len(tokens) <= window.total:
            return []
        in_view = set(tokens[-room:])
        gone = [x for x in found if image_tokens(x["id"], self.tower.tokens)[0] not in in_view]
        return gone[: room // self.tokenizer.image_length] if gone and gone[0] is found[0] else []

    def _encode(self, items: list[tuple[str, Pixels]]) -> list[dict[str, Any]]:
        ids, fitted = zip(*items, strict=True)
        encoded = zip(ids, self.tower.encode(fitted), strict=True)
        return [{"id": id, "rows": rows.numpy()} for id, rows in encoded]

    def _embedder(self, images: Sequence[dict[str, Any]]) -> Embed:
        places: dict[int, tuple[NDArray[np.float32], int]] = {}

        def embed(tokens: list[int]) -> NDArray[np.float32] | None:
            if min(tokens) >= 0:
                return None
            for image in () if places else (each for each in images if "rows" in each):
                own = image_tokens(image["id"], self.tower.tokens)
                places.update((token, (image["rows"], at)) for at, token in enumerate(own))
            return np.stack([rows[at] for rows, at in (places[t] for t in tokens if t < 0)])

        return embed

    def _read_into(self, state: Any, media: object, where: str) -> list[Part]:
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


def _by_id(images: LatentBuffer) -> dict[str, Any]:
    return {handle.view()["id"]: handle for handle in images.handles()}


def _unknown(id: str) -> InvalidInput:
    return InvalidInput(f"this session holds no image {id!r}; send the image itself, not its id")
