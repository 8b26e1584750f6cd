"""Whisper as stages: transformers' layers, in steps short enough to share with other sessions."""

import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, pad, scaled_dot_product_attention
from transformers import WhisperForConditionalGeneration, WhisperProcessor
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE
from transformers.utils import logging

from tenuto.errors import InvalidInput
from tenuto.media.audio import RATE
from tenuto.models.hub import read_json
from tenuto.models.mapped import detach_from_files
from tenuto.ops.model import Turn
from tenuto.ops.stages import Changes, Relay, Stage
from tenuto.state.intermediate import Entries

LAYER_COST = 96
"""Of a step's 256: two recordings at a time, and room for every decode."""
# Whisper's own test for a window with no speech, whose text is then made up.
NO_SPEECH_PROBABILITY = 0.6
DOUBTFUL_LOGPROB = -1.0
SURELY_NO_SPEECH = 0.85
"""Faint noise passes that test as a confident "you"."""
LOOP_COMPRESSION = 2.4
"""Text that compresses better than this repeats itself, and is written again, warmer."""
TEMPERATURES = (0, 0.2, 0.4, 0.6, 0.8, 1)


class Whisper:
    DEVICE_RESIDENT = ("embeddings", "whisper.heard", "whisper.written")

    def __init__(self, folder: Path, device: str = "cpu") -> None:
        if read_json(folder / "config.json").get("model_type") != "whisper":
            raise InvalidInput("listen= takes a Whisper model, such as openai/whisper-base")
        shows_progress = logging.is_progress_bar_enabled()
        logging.disable_progress_bar()
        try:
            self._processor: Any = WhisperProcessor.from_pretrained(folder)
            self._network: Any = WhisperForConditionalGeneration.from_pretrained(
                folder, dtype=torch.float32, use_safetensors=True
            ).requires_grad_(False)
            settings: Any = self._network.generation_config
            self._settings, self._no_speech = settings, settings.no_timestamps_token_id - 1
        except Exception as error:
            raise InvalidInput(
                f"cannot load Whisper from {folder} ({error}); fetch it again"
            ) from error
        finally:
            if shows_progress:
                logging.enable_progress_bar()
        self._device = device
        detach_from_files(self._network.to(device))
        self._encoder, self._decoder = self._network.model.encoder, self._network.model.decoder
        layers: list[Any] = [partial(self._encode, layer) for layer in self._encoder.layers]
        self._encoding = [
            Stage(each, LAYER_COST) for each in (self._embed, *layers, self._hand_over)
        ]
        self._decoding = Stage(self._decode, 1)

    @property
    def peak_bytes(self) -> int:
        """The most that one transcription keeps in the buffer."""
        config = self._network.config
        rows = (
            2 * config.decoder_layers * (config.max_source_positions + config.max_target_positions)
        )
        return int(4 * (rows * config.d_model + config.vocab_size))

    def language_token(self, language: object) -> int | None:
        """For a code such as "de" or "pt-BR". A model that knows only English needs none."""
        code = str(language).lower().replace("_", "-").partition("-")[0]
        known: dict[str, int | None] = getattr(self._settings, "lang_to_id", {"<|en|>": None})
        if f"<|{code}|>" not in known:
            raise InvalidInput(
                f"language must be the code of one that this Whisper knows, such as en, not "
                f"{language!r:.80}"
            )
        return known[f"<|{code}|>"]

    def transcribe(self, relay: Relay, samples: np.ndarray) -> Turn[str]:
        """The text of at most 30 seconds, decoded greedily unless that loops."""
        relay.update({"features": samples})
        for stage in self._encoding:
            yield from relay.run(stage)
        decode = partial(self._processor.tokenizer.decode, clean_up_tokenization_spaces=False)
        for temperature in TEMPERATURES:
            tokens = yield from self._write(relay, temperature)
            text = str(decode(tokens, skip_special_tokens=True)).strip()
            if len(text.encode()) <= LOOP_COMPRESSION * len(zlib.compress(text.encode())):
                break
            unwritten = [pair[:, :, :0] for pair in relay.entries["whisper"]["written"]]
            relay.update({"whisper.written": unwritten})
        relay.update({"whisper": None})
        return text

    def _write(self, relay: Relay, temperature: float) -> Turn[list[int]]:
        settings, generator = self._settings, torch.Generator().manual_seed(0)
        logits = yield from self._feed(relay, settings.decoder_start_token_id)
        no_speech = float(logits.softmax(0)[self._no_speech])
        if no_speech > SURELY_NO_SPEECH:
            return []
        prompt = self._prompt(logits, relay.entries.get("language"))
        for token in prompt:
            logits = yield from self._feed(relay, token)

        tokens: list[int] = []
        logprobs = []
        for _ in range(self._network.config.max_target_positions - len(prompt) - 1):
            if tokens:
                logits = yield from self._feed(relay, tokens[-1])
            logits[settings.suppress_tokens or []] = -torch.inf
            if not tokens:
                logits[settings.begin_suppress_tokens or []] = -torch.inf
            if temperature:
                chances = (logits / temperature).softmax(0)
                tokens.append(int(torch.multinomial(chances, 1, generator=generator)))
            else:
                tokens.append(int(logits.argmax()))
            logprobs.append(float(logits.log_softmax(0)[tokens[-1]]))
            if tokens[-1] == settings.eos_token_id:
                break
        made_up = no_speech > NO_SPEECH_PROBABILITY and fmean(logprobs) < DOUBTFUL_LOGPROB
        return [] if made_up else tokens

    def _prompt(self, logits: Tensor, language: int | None) -> list[int]:
        """What follows the start token, whose logits tell the language."""
        settings = self._settings
        if not getattr(settings, "is_multilingual", False):
            return [settings.no_timestamps_token_id]
        tuned_for = str(getattr(settings, "language", "")).lower().strip("<|>")
        code = TO_LANGUAGE_CODE.get(tuned_for, tuned_for)
        language = language or settings.lang_to_id.get(f"<|{code}|>")
        language = language or max(settings.lang_to_id.values(), key=lambda token: logits[token])
        return [language, settings.task_to_id["transcribe"], settings.no_timestamps_token_id]

    def _feed(self, relay: Relay, token: int) -> Turn[Tensor]:
        relay.update({"whisper.token": token})
        logits: Tensor = (yield from relay.run(self._decoding))["whisper"]["logits"]
        return logits.clone()

    def _embed(self, batch: list[Entries]) -> list[Changes]:
        sounds, encoder = [each["features"] for each in batch], self._encoder
        extract = self._processor.feature_extractor
        spectra = extract(sounds, sampling_rate=RATE, return_tensors="pt").input_features
        spectra = spectra.to(self._device)
        hidden = gelu(_convolve(encoder.conv1, spectra.mT))
        hidden = gelu(_convolve(encoder.conv2, hidden)) + encoder.embed_positions.weight
        return [{"features": None, "embeddings": rows} for rows in hidden]

    def _encode(self, layer: Any, batch: list[Entries]) -> list[Changes]:
        hidden = layer(torch.stack([each["embeddings"] for each in batch]), None)
        return [{"embeddings": rows} for rows in hidden]

    def _hand_over(self, batch: list[Entries]) -> list[Changes]:
        """The decoder needs only each layer's keys and values of what was heard."""
        changes: list[Changes] = []
        for each in batch:
            hidden = self._encoder.layer_norm(each["embeddings"])
            heard = [_keys_values(layer.encoder_attn, hidden) for layer in self._decoder.layers]
            written = [pair[:, :, :0] for pair in heard]
            changes.append({"embeddings": None, "whisper": {"heard": heard, "written": written}})
        return changes

    def _decode(self, batch: list[Entries]) -> list[Changes]:
        """One token of each transcription, however far each has come."""
        decoder, items = self._decoder, [each["whisper"] for each in batch]
        places = [(item["token"], item["written"][0].shape[2]) for item in items]
        tokens, positions = torch.tensor(places, device=self._device).T
        hidden = decoder.embed_tokens(tokens) + decoder.embed_positions.weight[positions]
        by_layer = []
        for index, layer in enumerate(decoder.layers):
            normed = layer.self_attn_layer_norm(hidden)
            new = _keys_values(layer.self_attn, normed).split(1, dim=2)
            old = [item["written"][index] for item in items]
            by_layer.append([torch.cat(pair, dim=2) for pair in zip(old, new, strict=True)])
            hidden += _attend(layer.self_attn, normed, by_layer[-1])
            heard = [item["heard"][index] for item in items]
            hidden += _attend(layer.encoder_attn, layer.encoder_attn_layer_norm(hidden), heard)
            hidden += layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden))))
        logits = self._network.proj_out(decoder.layer_norm(hidden))
        return [
            {"whisper": {"logits": row, "written": written}}
            for row, *written in zip(logits, *by_layer, strict=True)
        ]


def _convolve(layer: Any, rows: Tensor) -> Tensor:
    """Over [batch, time, channel], as a product: cuDNN would round float32 inputs to 10 bits."""
    padded = pad(rows, (0, 0, *layer.padding * 2))
    taps = padded.unfold(1, *layer.kernel_size, *layer.stride)
    return linear(taps.flatten(2), layer.weight.flatten(1), layer.bias)


def _keys_values(attention: Any, hidden: Tensor) -> Tensor:
    """From [rows, width] to [2, heads, rows, head_dim]."""
    pair = torch.stack([attention.k_proj(hidden), attention.v_proj(hidden)])
    return pair.view(2, len(hidden), attention.num_heads, -1).transpose(1, 2)


def _attend(attention: Any, hidden: Tensor, caches: Sequence[Tensor]) -> Tensor:
    """Each row of `hidden` attends to its own cache."""
    queries = attention.q_proj(hidden).view(len(hidden), 1, attention.num_heads, 1, -1)
    rows = [
        scaled_dot_product_attention(query, cache[:1], cache[1:]).flatten()
        for query, cache in zip(queries, caches, strict=True)
    ]
    output: Tensor = attention.out_proj(torch.stack(rows))
    return output
