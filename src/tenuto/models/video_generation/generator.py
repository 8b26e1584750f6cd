"""A turn that makes one chunk after another, for as long as someone watches."""

import math
import secrets
from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tenuto.errors import InvalidInput
from tenuto.identity import digest
from tenuto.models.video_generation.checkpoint import TEXT_TOKENS, Networks
from tenuto.models.video_generation.recipe import CHUNK, Recipe
from tenuto.models.wan import text as wan_text
from tenuto.models.wan.vae import DecoderCache, to_frames
from tenuto.ops import BackgroundJob, Call, Commit, HasReader, Model, Receive, Turn, refuse_unknown
from tenuto.state import CacheGroup, FixedState, LatentBuffer, PagedKV, PagePool, State

Frames = NDArray[np.uint8]

CLIP_CHUNKS = 7
"""Five seconds, the length that Wan was trained on."""
LONGEST_CLIP_CHUNKS = 100


class Prompt(NamedTuple):
    text: str
    ids: list[int]


class Request(NamedTuple):
    prompt: Prompt | None
    chunks: int | None
    seed: int | None


class Video(State):
    prompt: FixedState
    text: FixedState
    """The prompt's features."""
    seed: FixedState
    chunks: FixedState
    """How many have been made."""
    sink: LatentBuffer
    latents: LatentBuffer
    """The latest chunks: enough to fill the window again, and the decoder's cache."""
    kv: PagedKV
    decoder: FixedState


class VideoGenerator(Model):
    # One chunk's pass fills a GPU, so batches would gain nothing, and could change its bits.
    step_tokens = 1
    store_cache = False
    buffers_on_device = True

    def __init__(self, networks: Networks, recipe: Recipe, width: int, height: int) -> None:
        self._networks, self._recipe = networks, recipe
        transformer = networks.transformer.model
        config, dtype = transformer.config, transformer.patch_embedding.weight.dtype
        self._shape = (config.in_channels, CHUNK, height // 8, width // 8)
        frame_tokens = (height // 16) * (width // 16)
        self._chunk_tokens = CHUNK * frame_tokens
        self._kept_chunks = math.ceil(max(recipe.recent, networks.vae.decoder_reach) / CHUNK)
        self.cache_device = str(transformer.device)
        self.cache_groups = (
            CacheGroup(
                config.num_layers,
                config.num_attention_heads,
                config.attention_head_dim,
                dtype,
                window=recipe.recent * frame_tokens,
                sink=recipe.sink * frame_tokens,
            ),
        )
        self._identity = {
            "model": "video generator",
            "weights": networks.digest.hex(),
            "dtype": str(dtype),
            "size": f"{width}x{height}",
            "sink": str(recipe.sink),
            "window": str(recipe.window),
        }
        self._state_bytes = self._measure_state(recipe.window * frame_tokens)

    @property
    def identity(self) -> Mapping[str, str]:
        return self._identity

    def new_state(self, pool: PagePool) -> Video:
        return Video(
            prompt=FixedState(),
            text=FixedState(),
            seed=FixedState(),
            chunks=FixedState(0),
            sink=LatentBuffer(),
            latents=LatentBuffer(self._kept_chunks),
            kv=PagedKV(pool),
            decoder=FixedState(),
        )

    def derived(self, state: Video, /) -> Collection[str]:
        # Not `kv`: its later layers depend on frames that have left the window.
        return ["decoder"]

    def prepare(self, content: Any, /, **options: Any) -> Request:
        refuse_unknown("option", options, ["chunks", "seed"])
        chunks, seed = _count(options, "chunks", least=1), _count(options, "seed", least=0)
        return Request(None if content is None else self._read_prompt(content), chunks, seed)

    def turn_bytes(self, request: Request, /) -> int:
        """All of it, since a new prompt replaces the window while the history holds the old."""
        return self._state_bytes

    def turn(self, state: Video, request: Request, /) -> Turn[Frames | None]:
        has_reader = yield HasReader()
        if not has_reader and (request.chunks or 0) > LONGEST_CLIP_CHUNKS:
            raise InvalidInput(
                f"send returns at most {LONGEST_CLIP_CHUNKS} chunks, not {request.chunks:,}; "
                "stream a longer video"
            )
        if request.seed is not None:
            state.seed.commit(request.seed)
        elif state.seed.view() is None:
            state.seed.commit(secrets.randbits(32))

        prompt = request.prompt
        if not has_reader:
            clip = []
            for _ in range(request.chunks or CLIP_CHUNKS):
                clip.append((yield from self._next_chunk(state, prompt)))
            frames: Frames = yield BackgroundJob(partial(np.concatenate, clip))
            return frames
        for _ in range(request.chunks) if request.chunks else count():
            while (sent := (yield Receive(wait=False))) is not None:
                prompt = yield BackgroundJob(partial(self._read_prompt, sent))
            if not (yield Commit((yield from self._next_chunk(state, prompt)))):
                break
        return None

    def _read_prompt(self, text: object) -> Prompt:
        if not isinstance(text, str) or not text.strip():
            raise InvalidInput(f"a prompt is text that describes the video, not {text!r:.80}")
        return Prompt(text, self._networks.tokenize(text, "the prompt"))

    def _next_chunk(self, state: Video, prompt: Prompt | None) -> Turn[Frames]:
        if prompt and prompt.text != state.prompt.view():
            yield from self._change_prompt(state, prompt)
        if (text := state.text.view()) is None:
            raise InvalidInput("this video has no prompt yet; give one with its first turn")
        number = state.chunks.view()
        past = min(number * CHUNK, self._recipe.window - CHUNK)
        latents = yield from self._denoise(state, text, past)
        yield self._write(state, latents, text, past)
        frames = yield from self._decode(state, latents)
        if number * CHUNK < self._recipe.sink:
            state.sink.append(latents)
        state.latents.append(latents)
        state.chunks.commit(number + 1)
        return frames

    def _change_prompt(self, state: Video, prompt: Prompt) -> Turn[None]:
        """The cache would go on showing the old prompt, so its frames are read under the new."""
        state.prompt.commit(prompt.text)
        state.text.commit((yield Call(self._encode, prompt.ids, key=prompt.ids)))
        text, latents = state.text.view(), state.latents.view()
        recent = min(state.chunks.view() - len(state.sink), self._recipe.recent // CHUNK)
        state.kv.allocate()
        for index, chunk in enumerate(state.sink.view() + latents[len(latents) - recent :]):
            yield self._write(state, chunk, text, index * CHUNK)

    def _denoise(self, state: Video, text: Tensor, past: int) -> Turn[Tensor]:
        """Each pass guesses the clean chunk, and the next begins from that with less noise."""
        # Keyed by the chunk's number and drawn on the CPU, so that nothing else can change it.
        key = digest([state.seed.view(), state.chunks.view()])
        random = torch.Generator().manual_seed(int.from_bytes(key[:8]))
        clean = torch.zeros(self._shape, device=self.cache_device)
        for level in self._recipe.noise_levels:
            noisy = clean.lerp(torch.randn(self._shape, generator=random).to(clean), level)
            flow = partial(self._networks.transformer.flow, noisy, level, text, state.kv, past)
            clean = noisy - level * (yield Call(_run, flow))
        return clean

    def _write(self, state: Video, latents: Tensor, text: Tensor, past: int) -> Call:
        write = partial(self._networks.transformer.write, latents, text, state.kv, past)
        return Call(_run, write, rows=[(state.kv, self._chunk_tokens)])

    def _decode(self, state: Video, latents: Tensor) -> Turn[Frames]:
        if (cache := state.decoder.view()) is None:
            cache = []
            for earlier in state.latents.view():
                _, cache = yield Call(_run, partial(self._pictures, earlier, cache))
        pictures = Call(_run, partial(self._pictures, latents, cache))
        decoded: tuple[Frames, DecoderCache] = yield pictures
        state.decoder.commit(decoded[1])
        return decoded[0]

    def _pictures(self, latents: Tensor, cache: DecoderCache) -> tuple[Frames, DecoderCache]:
        pixels, cache = self._networks.vae.decode_next(latents[None], cache)
        return np.ascontiguousarray(to_frames(pixels[0])), cache

    @torch.inference_mode()
    def _encode(self, prompts: list[list[int]]) -> list[Tensor]:
        return [wan_text.encode(self._networks.text_encoder, ids, TEXT_TOKENS) for ids in prompts]

    def _measure_state(self, window_tokens: int) -> int:
        (group,), (channels, _, rows, columns) = self.cache_groups, self._shape
        token_bytes = 2 * group.layers * group.heads * group.head_dim * group.dtype.itemsize
        attention = window_tokens * token_bytes + 4 * group.page_bytes  # Two runs, each two ends.
        _, cache = self._pictures(torch.zeros(channels, CHUNK, 1, 1), [])
        decoder = rows * columns * sum(each.nbytes for each in cache if isinstance(each, Tensor))
        latents = (self._kept_chunks + self._recipe.sink // CHUNK) * math.prod(self._shape) * 4
        text = TEXT_TOKENS * self._networks.text_encoder.config.d_model * group.dtype.itemsize
        return int(attention + decoder + latents + text)


@torch.inference_mode()
def _run(passes: list[Callable[[], Any]]) -> list[Any]:
    return [one() for one in passes]


def _count(options: Mapping[str, Any], name: str, least: int) -> int | None:
    if (value := options.get(name)) is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise InvalidInput(f"{name} must be a whole number from {least} up, not {value!r:.80}")
    return int(value)
