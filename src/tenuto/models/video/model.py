"""A chat whose messages may hold images. Each is encoded once, and the session keeps its rows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenuto.errors import InvalidInput
from tenuto.media.image import Pixels
from tenuto.memory.prefix import common_prefix
from tenuto.models.chat.context import Prompt
from tenuto.models.chat.conversation import Request
from tenuto.models.chat.messages import Message, Part, ReadMedia, image_ids, parse_content
from tenuto.models.chat.model import ChatModel
from tenuto.models.chat.options import Options
from tenuto.models.chat.receipts import Receipt
from tenuto.models.chat.transcript import Transcript
from tenuto.models.video.album import Album
from tenuto.models.video.tokenizer import VideoTokenizer, image_tokens
from tenuto.models.video.tower import Tower
from tenuto.ops.forward import Embed
from tenuto.ops.model import Turn, refuse_unknown, verb
from tenuto.ops.reply import Reply, Usage
from tenuto.ops.work import Call
from tenuto.state import LatentBuffer, PagePool
from tenuto.state.base import StateObject


class VideoChat(ChatModel):
    """The state's `images` are `{"id", "rows"}`; those that a session begins with have `pixels`
    in place of `rows` until its first turn."""

    tokenizer: VideoTokenizer

    def __init__(self, text: ChatModel, tokenizer: VideoTokenizer, tower: Tower) -> None:
        identity = {**text.identity, "vision": tower.identity}
        super().__init__(text.decoder, tokenizer, identity, text.adapters)
        self.tower = tower
        self.arithmetic += f" {tower.arithmetic}"

    def cache_objects(self, pool: PagePool) -> dict[str, StateObject]:
        return {**super().cache_objects(pool), "images": LatentBuffer()}

    def check_cache(self, state: Any) -> None:
        super().check_cache(state)
        for image in state.images.view():
            if "pixels" not in image:
                self._check_rows(image)

    def reader(self, state: Any = None) -> ReadMedia:
        return Album(self.tower.fit) if state is None else partial(self._read_into, state)

    def turn_bytes(self, request: Request, /) -> int:
        count = len(image_ids(request.messages))
        tokens = min(count * self.tokenizer.image_length, self.max_context)
        rows = count * self.tower.tokens * self.tower.hidden * 4
        return super().turn_bytes(request) + (count and rows + self.cache_bytes(tokens))

    def prepare_observe(self, media: Any, /, **options: Any) -> Request:
        refuse_unknown("option", options, ("idempotency_key", "cache_salt"))
        parsed, album = Options.parse(options, self.vocab_size), self.reader()
        content = parse_content(media, "media", album)
        if isinstance(content, str) or any(part["type"] != "image" for part in content):
            raise InvalidInput(
                "observe takes images or video, such as a pathlib.Path; text goes to send"
            )
        receipt = Receipt.of([{"observed": content}], parsed)
        return Request([{"role": "user", "content": content}], parsed, receipt, media=album)

    @verb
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
        return messages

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
        held = {image["id"]: image for image in state.images.view()}
        for id in dict.fromkeys(ids):
            if "rows" in (image := held.get(id, {})):
                continue
            if (pixels := request.media.pixels.get(id, image.get("pixels"))) is None:
                raise _unknown(id)
            key, cost = (id, request.options.cache_salt), self.step_tokens // 2
            # The frames of an endless stream would only fill the cache.
            encoded = yield Call(self._encode, (id, pixels), cost=cost, key=key, cached=not endless)
            state.images.append(encoded)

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

    def _check_rows(self, image: dict[str, Any]) -> None:
        rows, shape = image["rows"], (self.tower.tokens, self.tower.hidden)
        if not isinstance(rows, np.ndarray) or (rows.shape, rows.dtype) != (shape, np.float32):
            raise ValueError("an image is not as this model encodes it")


def _by_id(images: LatentBuffer) -> dict[str, Any]:
    return {handle.view()["id"]: handle for handle in images.handles()}


def _unknown(id: str) -> InvalidInput:
    return InvalidInput(f"this session holds no image {id!r}; send the image itself, not its id")
